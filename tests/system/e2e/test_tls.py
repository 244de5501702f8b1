"""Real clients over TLS: behind nginx as docs/operating/tls.md sets it up, and on the api's own.

Each client has only the variables that `caisson env` prints. No certificate names 127.0.0.1.
"""

import asyncio
import hashlib
import json
import os
import random
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.asyncio.client import connect

from caisson import AsyncSandbox, Client, Sandbox, errors
from caisson_bench.harness.namespaces import new_namespace
from caisson_host.trial.certificates import Authority
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from tests.support import nginx
from tests.support.e2b_clients.environments import install_all
from tests.support.e2b_clients.running import Interpreter, PythonClient, run_javascript
from tests.support.installation import CACHE, PATIENCE, Installation, wait_for
from tests.system.e2e.test_ports import ECHO, SERVERS, WEB

pytestmark = pytest.mark.vm

DOMAIN = "sandboxes.example.net"
NAMES = ["localhost", f"*.{DOMAIN}"]
DATA = random.Random(0).randbytes(3 << 20)
EXAMPLE = Path(__file__).parents[3] / "examples/grpc_client.py"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    install_all()
    # The installation will have no way to Debian's archive.
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    folder = tmp_path_factory.mktemp("tls")
    api = {"port": 8470, "grpc_port": 8471, "ingress_url": f"https://{DOMAIN}"}
    settings = {"api": api, "scheduler": {"pool_size": 0}}
    env = {"XDG_CACHE_HOME": str(folder)}
    with new_namespace() as namespace, Installation(settings, namespace.path, env) as own:
        with namespace.entered(), Client(own.url, own.api_key) as client:
            box = Sandbox.create(client=client)
            box.processes.start(["python3", "-c", SERVERS])
            with box.ports.http(WEB) as web:
                wait_for(lambda: web.get("/").is_success, "the servers")
        authority = Authority(folder, "authority")
        yield SimpleNamespace(
            own=own, namespace=namespace, folder=folder, authority=authority, box_id=box.id
        )


@pytest.fixture
def installation(site):
    with site.namespace.entered():
        yield site.own


def restart_api(own, **settings):
    own.configure({"api": settings})
    own.kill("api")
    return own.up()


def exported(own, **env):
    words = shlex.split(own.cli("env", env=env).stdout)
    return dict(word.split("=", 1) for word in words if word != "export")


@pytest.fixture(scope="module", params=["nginx", "own"])
def front(request, site):
    own, pair, root = site.own, site.authority.issue(NAMES), str(site.authority.root)
    with ExitStack() as stack:
        if request.param == "nginx":
            if own.settings.api.tls_cert:
                restart_api(
                    own, tls_cert="", tls_key="", tls_ca="", ingress_url=f"https://{DOMAIN}"
                )
            logs = stack.enter_context(nginx.nginx(site.namespace, nginx.documented(), pair))
            # As on another machine.
            given = {"CAISSON_URL": "https://localhost", "CAISSON_API_KEY": own.api_key}
            given |= {"CAISSON_HOME": str(site.folder / "none"), "CAISSON_CA_CERT": root}
            variables = exported(own, **given)
            yield SimpleNamespace(variables=variables, port=443, grpc="localhost:443", logs=logs)
        else:
            files = {"tls_cert": pair, "tls_key": pair, "tls_ca": root}
            started = restart_api(own, ingress_url=f"https://{DOMAIN}:8470", **files)
            assert "https://localhost:8470" in started.stderr and "tls" not in started.stderr
            variables = exported(own)
            yield SimpleNamespace(variables=variables, port=8470, grpc="localhost:8471", logs=None)


@pytest.fixture
def box(site, front, installation, monkeypatch):
    for name, value in front.variables.items():
        if name.startswith("CAISSON_"):
            monkeypatch.setenv(name, value)
    with Client() as client:
        yield Sandbox.connect(site.box_id, client=client)


def trusting(site):
    return ssl.create_default_context(cafile=site.authority.root)


def echoed(address):
    with socket.create_connection(address, PATIENCE) as connection:
        connection.sendall(DATA)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_output_comes_as_it_is_written_and_a_wait_can_be_cut(box):
    process = box.processes.start("echo first; exec sleep 1000")
    with closing(process.output()) as output:
        assert next(output).data == b"first\n"
    with pytest.raises(errors.DeadlineExceededError):
        process.wait(timeout=0.2)
    process.kill()


def test_a_large_upload_is_passed_on_while_it_is_sent(box):
    box.run("rm -rf /tmp/up; mkdir /tmp/up", check=True)

    def pieces():
        yield DATA
        # The file has no name until it is whole.
        opened = "ls -l /proc/*/fd | grep /tmp/up/"
        wait_for(lambda: box.run(opened, user="root").stdout, "the upload to reach the guest")
        yield DATA

    box.files.write("/tmp/up/file", pieces())
    assert box.files.read("/tmp/up/file") == DATA * 2


async def test_the_async_sdk_follows(box):
    same = await AsyncSandbox.connect(box.id)
    process = await same.processes.start("sleep 1000")
    with pytest.raises(errors.DeadlineExceededError):
        await process.wait(timeout=0.2)
    await process.kill()
    async with await same.ports.http(WEB) as web:
        assert (await web.post("/", content=DATA)).json()["md5"] == hashlib.md5(DATA).hexdigest()


def test_forward_carries_tcp_and_its_half_close(box, front, installation):
    argv = installation.argv("forward", box.id, ECHO, "--local-port", 0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env=front.variables | {"PATH": os.defpath}, **pipes) as command:
        try:
            host, port = command.stdout.readline().strip().split(":")
            assert echoed((host, int(port))) == DATA
        finally:
            command.terminate()
        assert "Error" not in command.stderr.read()


def test_a_link_opens_a_port_under_its_own_name(box, site, front):
    link = urlsplit(box.ports.access(WEB).link)
    origin = f"https://{link.netloc}"
    assert (link.scheme, link.port or 443) == ("https", front.port)
    address = f"https://127.0.0.1:{front.port}"
    with httpx.Client(base_url=address, verify=trusting(site), trust_env=False) as browser:

        def get(target, **headers):
            named = {"headers": {"host": link.netloc, **headers}, "timeout": PATIENCE}
            return browser.get(target, extensions={"sni_hostname": link.hostname}, **named)

        entry = get(f"/a%2Fb?{link.query}")
        cookie, *attributes = entry.headers["set-cookie"].split("; ")
        assert cookie.startswith("__Host-") and "Secure" in attributes
        seen = get(entry.headers["location"], cookie=cookie, origin=origin).json()
        assert seen["path"] == "/a%2Fb"
        assert (seen["x-forwarded-proto"], seen["x-forwarded-host"]) == ("https", link.netloc)
        assert get("/", cookie=cookie, origin=f"http://{link.netloc}").status_code == 403
    if front.logs:
        log = (front.logs / "caisson.log").read_text()
        assert link.hostname in log and link.query not in log


async def test_a_websocket_reaches_a_port_and_ends_cleanly(box, site, front, installation):
    access = box.ports.access(WEB)
    async with connect(
        access.url.replace("http", "ws", 1),
        sock=socket.create_connection(("127.0.0.1", front.port)),
        ssl=trusting(site),
        additional_headers={"Caisson-Port-Token": access.token},
        open_timeout=PATIENCE,
    ) as talk:
        await talk.send("hello")
        assert [message async for message in talk] == ["hello"]
    assert "call failed" not in installation.log("api")


def test_the_consoles_link_signs_in(site, front, installation):
    link = installation.cli("console", "--print", env=front.variables).stdout.strip()
    page, _, ticket = link.partition("#ticket=")
    with httpx.Client(verify=trusting(site), trust_env=False, timeout=PATIENCE) as browser:
        opened = browser.get(page.removesuffix("/"), follow_redirects=True)
        assert opened.url == page and page.startswith("https:") and "<html" in opened.text
        redeemed = browser.post(f"{page}tickets/redeem", headers={"x-api-key": ticket})
        assert redeemed.json()["key"] == installation.api_key


def test_grpc_uploads_and_streams(front, installation):
    argv = [sys.executable, EXAMPLE, front.grpc]
    done = subprocess.run(argv, env=front.variables, capture_output=True, text=True)
    assert done.stdout == "600000 play.txt\n", done.stderr


async def in_e2b(e2b, sandbox_id):
    box = await e2b.Sandbox.connect(sandbox_id, timeout=3600)
    data = os.urandom(2 << 20)
    await box.files.write("/tmp/e2b", data)
    assert await box.files.read("/tmp/e2b", format="bytes") == data
    # This returns with the stream's first event, long before its end.
    running = await box.commands.run("sleep 1000", background=True, timeout=0)
    await running.kill()
    assert (await box.commands.run("echo hello")).stdout == "hello\n"
    return box.download_url("/tmp/e2b")


def under_e2b(installation, variables, version, function, *arguments):
    with closing(Interpreter(installation, version, variables)) as interpreter:
        is_old = version == "old"
        return PythonClient(interpreter, is_old, is_async=not is_old).run(function, *arguments)


@pytest.mark.parametrize("version", ["old", "new"])
def test_e2bs_python_sdk_follows(site, front, installation, version):
    url = under_e2b(installation, front.variables, version, in_e2b, site.box_id)
    assert url.startswith(f"{front.variables['CAISSON_URL']}/")


def test_e2bs_javascript_sdk_follows(site, front, installation):
    source = """
        const box = await e2b.Sandbox.connect(id, {timeoutMs: 3600_000});
        await box.files.write('/tmp/js', 'x'.repeat(2 << 20));
        console.log((await box.commands.run('wc -c < /tmp/js')).stdout);
    """
    printed = run_javascript(installation, source, front.variables, id=site.box_id)
    assert int(printed) == 2 << 20


def test_e2bs_upload_url_leads_back_by_tls(site, front, installation):
    url, key = front.variables["E2B_API_URL"], {"x-api-key": installation.api_key}
    with httpx.Client(verify=trusting(site), trust_env=False, timeout=PATIENCE) as http:
        made = http.post(f"{url}/v3/templates", json={"name": f"at-{front.port}"}, headers=key)
        template = made.raise_for_status().json()["templateID"]
        found = http.get(f"{url}/templates/{template}/files/abc", headers=key).raise_for_status()
    assert found.json()["url"].startswith(f"{url}/")


@pytest.mark.parametrize("front", ["nginx"], indirect=True)
def test_a_proxy_that_drops_upgrades_is_named(box, site):
    lacking = re.sub(r".*proxy_set_header (Upgrade|Connection).*", "", nginx.documented())
    pair, failures = site.authority.issue(NAMES), []
    with (
        nginx.nginx(site.namespace, lacking.replace("listen 443", "listen 444"), pair, 444),
        Client("https://localhost:444") as client,
        Sandbox.connect(box.id, client=client).ports.forward(ECHO, on_error=failures.append) as to,
        pytest.raises(OSError),
    ):
        echoed(to)
    assert "Upgrade" in str(failures[0])


@pytest.mark.parametrize("front", ["own"], indirect=True)
def test_local_clients_need_no_dns_after_a_renewal(site, front, installation, monkeypatch):
    own = installation
    pid, path = own.pid("api"), own.settings.api.tls_cert
    before = path.read_bytes()
    shutil.copy(site.authority.issue(["api.example.com"]), path)
    try:
        refusal = wait_for(lambda: own.cli("ls", check=False).stderr, "the new certificate")
        assert "not valid for 'localhost'" in refusal
        assert "https://api.example.com:8470" in own.up().stderr and own.pid("api") == pid
        findings = json.loads(own.cli("doctor", "--json", check=False).stdout)
        assert {each["name"]: each["status"] for each in findings if "tls" in each["name"]} == {
            "tls": "ok",
            "tls clients": "ok",
            "tls for ports": "warning",
        }
        variables = exported(own)
        assert variables["E2B_API_URL"] == "https://api.example.com:8470"
        assert own.cli("console", "--print", env=variables).stdout.startswith("https://api.example")
        own.cli("mcp", env=variables)

        monkeypatch.setenv("CAISSON_HOME", str(own.home.path))
        monkeypatch.delenv("CAISSON_URL", raising=False)
        monkeypatch.delenv("CAISSON_API_KEY", raising=False)
        box = Sandbox.connect(site.box_id)
        with box.ports.http(WEB) as web, box.ports.forward(ECHO) as address:
            assert web.get("/").is_success and echoed(address) == DATA
    finally:
        path.write_bytes(before)


@pytest.mark.parametrize("front", ["own"], indirect=True)
def test_clients_refuse_an_authority_that_they_were_not_given(site, front, installation):
    own, other = installation, Authority(site.folder, "other").root
    for command in (["ls"], ["console", "--print"]):
        done = own.cli(*command, env=front.variables | {"CAISSON_CA_CERT": str(other)}, check=False)
        assert "CERTIFICATE_VERIFY_FAILED" in done.stderr and "CAISSON_CA_CERT" in done.stderr
    plain = front.variables | {"CAISSON_URL": "http://localhost:8470"}
    assert "must begin with https://" in own.cli("ls", env=plain, check=False).stderr


async def metadata_in_e2b(e2b, sandbox_id):
    return (await e2b.Sandbox.get_info(sandbox_id)).sandbox_id


@pytest.mark.parametrize("front", ["own"], indirect=True)
def test_the_pages_self_signed_certificate_needs_no_other_setting(site, front, installation):
    (command,) = re.findall(r"```sh\n(openssl .*?)```", nginx.PAGE.read_text(), re.DOTALL)
    subprocess.run(command, shell=True, cwd=installation.home.path, check=True, capture_output=True)
    restart_api(installation, tls_cert="cert.pem", tls_key="key.pem", tls_ca="")
    installation.cli("inspect", site.box_id)
    variables = exported(installation)
    assert under_e2b(installation, variables, "new", metadata_in_e2b, site.box_id) == site.box_id
