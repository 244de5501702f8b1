"""Work in a running sandbox while the scheduler, the vault or their database is dead."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from caisson import Sandbox
from caisson_api.auth.api_keys import FRESH_SECONDS
from caisson_api.frontends.e2b.envd.signatures import FileQuery, signer
from tests.support.installation import PATIENCE, wait_for

PORT, FILE = 8000, "/tmp/index.html"
BRIEF_SECONDS = 3


@pytest.fixture(scope="module")
def boxes(installation):
    """A private one and a public one, each with a web server."""
    with Sandbox.create() as private, Sandbox.create(public=True) as public:
        for box in (private, public):
            box.files.write(FILE, "here")
            box.processes.start(["python3", "-m", "http.server", "-d", "/tmp", str(PORT)])
        for box in (private, public):
            with box.ports.http(PORT) as web:
                wait_for(lambda web=web: web.get("/").is_success, "the web server")
        yield private, public


@pytest.fixture(scope="module")
def ways(installation, boxes):
    """Each way into a sandbox, as a request."""
    private, public = boxes
    connected = installation.http.post(f"/sandboxes/{private.id}/connect", json={"timeout": 3600})
    e2b, access = connected.raise_for_status().json(), private.ports.access(PORT)
    key = {"x-api-key": installation.api_key}
    token = {"x-access-token": e2b["envdAccessToken"]}
    host = {"host": urlsplit(access.url).netloc}
    signature = signer(FileQuery(path=FILE), "read")(e2b["envdAccessToken"]).decode()
    cat = f'{{"process": {{"cmd": "cat", "args": ["{FILE}"]}}}}'.encode()

    def get(url, headers=None, **params):
        return {"method": "GET", "url": url, "headers": headers, "params": params}

    return {
        "command": {
            "method": "POST",
            "url": f"/v1/sandboxes/{private.id}/processes",
            "headers": key,
            "json": {"command": {"argv": ["cat", FILE]}},
        },
        "file": get(f"/v1/sandboxes/{private.id}/files/content", key, path=FILE),
        "E2B's command": {
            "method": "POST",
            "url": "/process.Process/Start",
            "headers": token | {"content-type": "application/connect+json"},
            "content": len(cat).to_bytes(5) + cat,
        },
        "E2B's file": get("/files", token, path=FILE),
        "signed URL": get("/files", path=FILE, signature=signature),
        "public port": get("/", {"host": urlsplit(public.ports.access(PORT).url).netloc}),
        "private port": get("/", host | {"caisson-port-token": access.token}),
        "port by link": get("/", host | {"cookie": urlsplit(access.link).query}),
        "E2B's port": get(
            "/",
            {
                "e2b-sandbox-id": private.id,
                "e2b-sandbox-port": str(PORT),
                "e2b-traffic-access-token": e2b["trafficAccessToken"],
            },
        ),
    }


def attempt(installation, ways):
    """Tries all at once. A way gives "works", "unavailable", or else its reply."""
    with httpx.Client(base_url=installation.url, timeout=PATIENCE, trust_env=False) as client:

        def outcome(request):
            reply = client.request(**request)
            # A command's output comes in base64.
            if reply.text == "here" or "aGVyZQ==" in reply.text:
                return "works"
            # E2B's streams tell of an error in their body.
            if reply.status_code == 503 or '"unavailable"' in reply.text:
                return "unavailable"
            return reply.status_code, reply.text

        with ThreadPoolExecutor(len(ways)) as pool:
            return dict(zip(ways, pool.map(outcome, ways.values()), strict=True))


def use_all(installation, ways):
    def settled():
        outcomes = attempt(installation, ways)
        return "unavailable" not in outcomes.values() and outcomes

    assert wait_for(settled, "the services") == dict.fromkeys(ways, "works")


@pytest.mark.parametrize("service", ["scheduler", "vault", "postgres"])
def test_commands_files_and_ports_go_on(installation, boxes, ways, service):
    use_all(installation, ways)
    no_token = ways["private port"] | {"headers": {"host": ways["private port"]["headers"]["host"]}}
    with installation.killed(service):
        time.sleep(FRESH_SECONDS)
        assert attempt(installation, ways) == dict.fromkeys(ways, "works")
        assert attempt(installation, {"no token": no_token})["no token"][0] == 403
        boxes[0].files.write("/tmp/written", service)
        assert boxes[0].run(["cat", "/tmp/written"]).stdout == service
        assert not installation.pid(service)


def test_they_stop_after_the_stated_time_and_return_with_the_services(installation, ways):
    def restart_api(stale_seconds):
        installation.configure({"api": {"stale_seconds": stale_seconds}})
        installation.kill("api")
        installation.wait_ready("api")

    with ExitStack() as stack:
        stack.callback(restart_api, installation.settings.api.stale_seconds)
        restart_api(BRIEF_SECONDS)
        use_all(installation, ways)
        # Together, since each refusal first waits for a restart. A public port needs no vault,
        # and the first test shows that all else needs no scheduler.
        with installation.killed("scheduler"), installation.killed("vault"):
            time.sleep(BRIEF_SECONDS)
            outcomes = attempt(installation, ways)
        assert outcomes == dict.fromkeys(ways, "unavailable")
        use_all(installation, ways)
    installation.wait_ready()
