"""Links are revoked one by one, on every replica of the api."""

import json
import time
from contextlib import asynccontextmanager
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from caisson import Sandbox, errors
from caisson_api.auth import recheck
from caisson_api.http.server import serve_http
from caisson_api.main import assembled
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_lib.settings import Settings
from tests.support.installation import PATIENCE, wait_for

PORT = 8000
SERVER = r"""
import socketserver, time

class Ticks(socketserver.StreamRequestHandler):
    def handle(self):
        endless = b"/ticks" in self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while endless:
            self.wfile.write(b"tick\n")
            time.sleep(0.1)

socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Ticks).serve_forever()
"""


@asynccontextmanager
async def another_api(home):
    async with (
        assembled(Settings(home=home)) as api,
        serve_http(api.app, ip_address("127.0.0.1"), 0) as port,
    ):
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", key=await api.tokens.key())


@pytest.fixture(scope="module")
def replica(installation):
    """Visitors come here, and links are revoked through the installation's own api."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(another_api(installation.home)) as api,
        httpx.Client(base_url=api.url, timeout=PATIENCE, trust_env=False) as api.http,
    ):
        yield api


@pytest.fixture(scope="module")
def box(installation):
    with Sandbox.create() as box:
        box.processes.start(["python3", "-c", SERVER])
        with box.ports.http(PORT) as web:
            wait_for(lambda: web.get("/").is_success, "the server")
        assert not box.ports.links()
        yield box


def follow(replica, link):
    link = urlsplit(link)
    return replica.http.get(f"/?{link.query}", headers={"host": link.netloc})


def browser_after(replica, link):
    cookie = follow(replica, link).headers["set-cookie"].partition(";")[0]
    return {"host": urlsplit(link).netloc, "cookie": cookie}


def test_one_link_ends_with_its_cookie_and_connections(box, replica, installation, monkeypatch):
    monkeypatch.setattr(recheck, "RECHECK_SECONDS", 0.2)
    doomed, kept = box.ports.access(PORT), box.ports.access(PORT)
    gone, staying = (browser_after(replica, each.link) for each in (doomed, kept))
    with (
        replica.http.stream("GET", "/ticks", headers=gone) as cut,
        replica.http.stream("GET", "/ticks", headers=staying) as control,
    ):
        assert (cut.status_code, control.status_code) == (200, 200)
        installation.cli("link", "revoke", box.id, f" {doomed.link_id.upper()} ")
        began = time.monotonic()
        with pytest.raises(httpx.TransportError):
            for _ in cut.iter_lines():
                assert time.monotonic() < began + PATIENCE
        ticks, until = control.iter_lines(), time.monotonic() + 0.5
        while time.monotonic() < until:
            assert next(ticks) == "tick"
    assert follow(replica, doomed.link).status_code == 403
    assert replica.http.get("/", headers=gone).status_code == 403
    assert replica.http.get("/", headers=staying).status_code == 200
    listed = json.loads(installation.cli("link", "ls", box.id, "--json").stdout)
    assert [(each["id"], each["revoked"]) for each in listed[:2]] == [
        (kept.link_id, False),
        (doomed.link_id, True),
    ]
    assert box.ports.revoke(doomed.link).revoked
    for wrong in ("0" * 20, kept.link[:-1]):
        with pytest.raises(errors.NotFoundError, match="no such link"):
            box.ports.revoke(wrong)


def test_a_link_of_the_last_release_works_until_it_is_revoked(box, replica):
    access = box.ports.access(PORT)
    claim = Claim(f"{PORT}-{box.id}-{int(time.time()) + 3600}", box.ports.links()[0].key_id)
    link = f"{access.url}/?caisson_link={derive(replica.key, Purpose.LINK, claim)}"
    browser = browser_after(replica, link)
    assert replica.http.get("/", headers=browser).status_code == 200
    assert box.ports.revoke(f"{link}\r\n").port == PORT
    wait_for(lambda: replica.http.get("/", headers=browser).status_code == 403, "the link to end")
