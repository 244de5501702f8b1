"""Ordinary tools work in a guest, with no flag or proxy variable for the gateway's sake."""

import hashlib
import json
import re
import secrets
import shlex
import time
from contextlib import suppress
from pathlib import Path

import pytest

from caisson_bench.harness.process_tree import family
from tests.support.size import only_full, size
from tests.support.testbed import addresses, git, streams, tools
from tests.support.testbed.as_guest import run_as_guest
from tests.support.testbed.packages import APT_SOURCE
from tests.support.testbed.pages import MEBIBYTE
from tests.support.testbed.probe import Probe, request

VALUE = f"key-{secrets.token_hex(16)}"
IDLE_SECONDS = 125
HOSTS = ["api.test", "wiki.test", "git.test", "grpc.test", "socket.test"]


@pytest.fixture(scope="session")
def image():
    return tools.guest_tools()


@pytest.fixture(scope="module")
def box(image, product):
    product.client.scopes.create("clients")
    product.client.secrets.set("KEY", VALUE, hosts=HOSTS, scope="clients")
    product.client.secrets.set("GIT", product.internet.git.token, hosts=HOSTS, scope="clients")
    database = f"tcp://db.test:{addresses.DATABASE_PORT}"
    with tools.equipped_sandbox(
        product,
        image,
        allow=[*HOSTS, "notes.test", database, "pypi", "npm", "apt"],
        secrets=["KEY", "GIT"],
        scope="clients",
    ) as box:
        yield box


@pytest.fixture(scope="module")
def probe(box):
    return Probe(box)


@pytest.fixture(scope="module", autouse=True)
def idle_stream(image, probe):
    """Opened before the first test and finished by the last, so that the wait costs little."""
    with probe.tls("api.test") as connection:
        connection.send(request("api.test", "/events?gate=idle"))
        connection.receive_until(b"first")
        yield connection, time.monotonic()


@pytest.fixture
def marker():
    return secrets.token_hex(8)


def run(box, command, **options):
    result = box.run(command, **options)
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.stdout


def python(box, program):
    return run(box, ["python3", "-c", program], env={"PYTHONPATH": tools.PYTHON_PATH})


def arrived_with_the_secret(internet, marker):
    (arrived,) = internet.ledger.marked(marker)
    assert arrived.tls
    assert arrived.header("authorization") == f"Bearer {VALUE}"
    return arrived


@pytest.mark.parametrize(
    ("host", "flag", "version"),
    [("api.test", "", "2"), ("api.test", "--http1.1", "1.1"), ("wiki.test", "", "2|1.1")],
    ids=["HTTP/2", "HTTP/1.1", "origin without HTTP/2"],
)
def test_curl(box, internet, marker, host, flag, version):
    curl = f'curl -sS {flag} -w " %{{http_version}}" -H "Authorization: Bearer $KEY"'
    assert re.fullmatch(
        f"hello from {host} ({version})", run(box, f"{curl} https://{host}/{marker}")
    )
    arrived_with_the_secret(internet, marker)


@pytest.mark.parametrize("flag", ["--http2", "--http1.1"])
@pytest.mark.parametrize("host", ["api.test", "wiki.test"])
def test_head_gives_the_length_and_keeps_the_connection(box, host, flag):
    then = f"--next {flag} -w ' %{{num_connects}}' https://{host}/"
    output = run(box, f"curl -fsS {flag} --head https://{host}/ {then}")
    body = f"hello from {host}"
    assert f"content-length: {len(body)}" in output.lower().splitlines()
    assert output.splitlines()[-1] == f"{body} 0"


def test_curl_over_plain_http_and_through_a_redirect(box):
    output = run(box, "curl -sSL http://api.test/redirect?to=https://notes.test/")
    assert output == "hello from notes.test"


def test_curl_decompresses_a_scrubbed_response(box):
    urls = " ".join(f"https://api.test/echo?coding={c}" for c in ("gzip", "br", "zstd", "deflate"))
    output = run(box, f'curl -fsS --compressed -H "Authorization: Bearer $KEY" {urls}; echo $KEY')
    assert output.count(f"padding\nBearer {output.splitlines()[-1]}line 0 ") == 4


def test_curl_resumes_a_download(box):
    echo = "-H 'X-Text: 0123456789' https://notes.test/echo?of=x-text"
    assert run(box, f"curl -fsS -r 3-5 -w ' %{{http_code}}' {echo}") == "345 206"


def test_a_refusal_names_its_cause(box):
    refusal = run(box, "curl -sS -w '%{http_code}' -H 'Host: rival.test' http://api.test/")
    assert refusal.endswith("403")
    assert "rival.test" in refusal
    assert "Could not resolve host" in box.run("curl -sS https://rival.test/").stderr


def test_git_clones_and_pushes(box, internet):
    run(
        box,
        """set -e
        git clone https://x:$GIT@git.test/repo && cd repo
        echo pushed > new && git add new
        git -c user.name=Test -c user.email=test@git.test commit -m New
        git push origin HEAD:refs/heads/pushed""",
    )
    assert box.files.read_text("/home/user/repo/README") == git.README
    assert internet.git.read("pushed:new") == "pushed\n"


def test_pip(box):
    assert "tinypip is installed" in run(box, "pip install tinypip && python3 -m tinypip")


def test_uv(box):
    script = "uv venv && uv pip install tinyuv && .venv/bin/python -m tinyuv"
    assert "tinyuv is installed" in run(box, script)


def test_apt(box):
    script = f"""set -e
        rm /etc/apt/sources.list.d/*
        echo '{APT_SOURCE}' > /etc/apt/sources.list
        apt-get update --error-on=any && apt-get install -y tinyapt && tinyapt"""
    assert "tinyapt is installed" in run(box, script, user="root")


@only_full
def test_npm(box):
    script = "mkdir app && cd app && npm install tinynpm && node node_modules/tinynpm"
    assert "tinynpm is installed" in run(box, script)


def test_node_fetch(box, internet, marker):
    program = f"""
        const headers = {{authorization: `Bearer ${{process.env.KEY}}`}}
        fetch("https://api.test/{marker}", {{headers}}).then(r => r.text()).then(console.log)"""
    # Debian's Node reads the system's roots. The official build has only its own, as here.
    assert run(box, ["node", "--use-bundled-ca", "-e", program]) == "hello from api.test\n"
    arrived_with_the_secret(internet, marker)


def test_python_with_strict_certificate_checks(box, internet, marker):
    program = f"""
import os, ssl, sys, urllib.request
assert sys.version_info >= (3, 13)
assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
headers = {{"Authorization": "Bearer " + os.environ["KEY"]}}
request = urllib.request.Request("https://api.test/{marker}", headers=headers)
print(urllib.request.urlopen(request).read().decode())"""
    assert python(box, program) == "hello from api.test\n"
    arrived_with_the_secret(internet, marker)


@pytest.mark.parametrize(
    ("module", "client"), [("requests", "requests"), ("httpx", "httpx.Client(http2=True)")]
)
def test_python_library(box, internet, marker, module, client):
    program = f"""
import os, {module}
headers = {{"Authorization": "Bearer " + os.environ["KEY"]}}
print({client}.post("https://api.test/{marker}", headers=headers, json=[1]).text)"""
    assert python(box, program) == "hello from api.test\n"
    assert json.loads(arrived_with_the_secret(internet, marker).body) == [1]


def test_grpc_streams_both_ways_and_keeps_trailers(box, internet):
    program = """
import grpc, os, queue
channel = grpc.secure_channel("grpc.test", grpc.ssl_channel_credentials())
outgoing = queue.SimpleQueue()
metadata = [("authorization", "Bearer " + os.environ["KEY"])]
call = channel.stream_stream("/Test/Shout")(iter(outgoing.get, None), metadata=metadata)
for word in (b"one", b"two"):
    outgoing.put(word)
    print(next(call))
outgoing.put(None)
print(list(call), call.code().name, dict(call.trailing_metadata())["messages"])
try:
    channel.unary_unary("/Test/Fail")(b"")
except grpc.RpcError as error:
    print(error.code().name, error.details())"""
    assert python(box, program) == "b'ONE'\nb'TWO'\n[] OK 2\nNOT_FOUND no such thing\n"
    assert internet.ledger.saw(f"Bearer {VALUE}", at=addresses.GRPC)


def test_websocket(box, internet):
    program = """
import asyncio, os
from websockets.asyncio.client import connect
async def talk(headers):
    async with connect("wss://socket.test/", additional_headers=headers, open_timeout=None) as ws:
        for message in ("text", os.urandom(300_000), ["in ", "pieces"]):
            await ws.send(message)
            print(await ws.recv() in (message, "in pieces"))
        print(await asyncio.wait_for(await ws.ping(), 60) >= 0)
    print(ws.close_code)
asyncio.run(talk({"Authorization": "Bearer " + os.environ["KEY"]}))"""
    assert python(box, program).split() == ["True"] * 4 + ["1000"]
    assert internet.ledger.saw(f"Bearer {VALUE}", at=addresses.WEBSOCKET)


@pytest.mark.parametrize("flag", ["--http1.1", "--http2"])
def test_an_event_arrives_before_the_next_is_sent(box, internet, marker, flag):
    curl = f'curl -sSN {flag} -H "Authorization: Bearer $KEY" https://api.test/events?gate={marker}'
    received = b""
    for output in box.processes.start(curl).output(timeout=60):
        received += output.data
        if received == b"data: first\n\n":
            internet.pages.release(marker)
    assert received == b"data: first\n\ndata: second\n\n"


def test_opaque_tcp_passes_any_bytes_and_a_half_close(probe):
    with probe.tcp("db.test", addresses.DATABASE_PORT) as connection:
        connection.receive_until(streams.DATABASE_GREETING)
        connection.send(bytes(range(256)))
        connection.finish_sending()
        connection.drain()
    assert connection.received == streams.DATABASE_GREETING + bytes(range(256)) + b"goodbye"


def test_a_request_that_needs_no_change_arrives_byte_for_byte(probe, internet, marker):
    fields = [
        "x-lower: a",
        "X-UPPER:  two  spaces",
        "X-Twice: 1",
        "X-Twice: 2",
        "Content-Length: 2",
    ]
    sent = request("notes.test", f"/a%2Fb//c/../{marker}?q=%7e", *fields, method="PUT", body="hi")
    with probe.tls("notes.test") as connection:
        assert connection.ask(sent).status == 200
    assert any(sent in stream for stream in internet.ledger.received(addresses.NOTES))


@pytest.mark.parametrize("flag", size(usual=["--http2"], full=["--http1.1", "--http2"]))
def test_large_bodies_take_no_memory(box, product, internet, marker, flag):
    """The guest is far slower than the origin, so a gateway that buffered would hold it all."""
    mebibytes = 48
    run(box, "curl -fsS https://api.test/")
    netgw = [Path(f"/proc/{pid}") for pid in family(product.installation.pid("netgw"))]

    def peak():
        return [sum(map(int, re.findall(r"VmHWM:\s+(\d+)", status(each)))) / 1024 for each in netgw]

    def status(process):
        with suppress(OSError):  # A spare proxy may have ended.
            return (process / "status").read_text()
        return ""

    for process in netgw:
        (process / "clear_refs").write_text("5")
    before = peak()
    curl = f'curl -fsS {flag} -H "Authorization: Bearer $KEY"'
    download = f"{curl} https://api.test/large?mebibytes={mebibytes}"
    digest = run(box, f"set -o pipefail; {download} | {curl} -T - https://api.test/digest")
    assert digest == hashlib.sha256(MEBIBYTE * mebibytes).hexdigest()
    assert max(now - then for now, then in zip(peak(), before, strict=True)) < mebibytes / 3


def _on_the_host(product, box, script):
    """Its output with a guest's trust, having shown that it fails with only the host's."""
    namespace = product.namespace_of(box)
    untrusting = run_as_guest(namespace, None, script)
    result = run_as_guest(namespace, product.guest_trust(), script)
    assert result.returncode == 0, result.stderr
    return result.stdout, untrusting.stdout + untrusting.stderr


def test_java(product, box):
    source = shlex.quote("""
        import java.net.URI;
        import java.net.http.*;

        class Fetch {
            public static void main(String[] arguments) throws Exception {
                var request = HttpRequest.newBuilder(URI.create("https://api.test/")).build();
                var text = HttpResponse.BodyHandlers.ofString();
                System.out.print(HttpClient.newHttpClient().send(request, text).body());
            }
        }""")
    script = f"echo {source} > /Fetch.java; java /Fetch.java"
    output, without_trust = _on_the_host(product, box, script)
    assert output == "hello from api.test"
    assert "SSLHandshakeException" in without_trust


def test_chromium(product, box):
    # None of these concerns trust or proxies. As root it cannot use its own sandbox.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    page = ["--virtual-time-budget=30000", "--dump-dom", "https://api.test/scripted"]
    output, without_trust = _on_the_host(product, box, shlex.join(["chromium", *flags, *page]))
    assert "hello from api.test" in output
    assert "ERR_CERT_AUTHORITY_INVALID" in without_trust


def test_a_stream_outlasts_two_idle_minutes(idle_stream, internet):
    connection, since = idle_stream
    time.sleep(max(0, since + IDLE_SECONDS - time.monotonic()))
    internet.pages.release("idle")
    connection.receive_until(b"data: second\n\n")
