"""Requests that are under way when their right ends. Each also runs with the right left alone."""

import asyncio
from contextlib import suppress

import httpx
import pytest

from caisson_api.auth import recheck
from caisson_api.clients import channels
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_proto.api.v1 import file_pb2, sandbox_pb2, tunnel_pb2

pytestmark = [
    pytest.mark.parametrize("fresh_seconds", [0]),
    pytest.mark.parametrize("ends", [True, False]),
]
ACME = {"x-api-key": "acme"}
TOKEN = {"x-access-token": derive(bytes(32), Purpose.ACCESS, Claim("box", "acme"))}
FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%d"\r\n\r\ndata\r\n'


@pytest.fixture(autouse=True)
def long_timeouts(monkeypatch):
    monkeypatch.setattr(recheck, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(recheck, "TIMEOUT_SECONDS", 120)
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 120)


@pytest.mark.parametrize(
    ("method", "path", "headers", "start", "end"),
    [
        ("PUT", "/v1/sandboxes/box/files/content?path=a", ACME, b"start", b"end"),
        ("POST", "/files", TOKEN | FORM, PART % 1 + PART % 2, PART % 3 + b"--b--\r\n"),
    ],
    ids=["native", "E2B"],
)
async def test_an_upload_ends_with_its_key(api, ends, method, path, headers, start, end):
    begun, late = asyncio.Event(), []

    async def write(requests):
        async for request in requests:
            if begun.is_set() and request.last:
                late.append(request)
            begun.set()
        return file_pb2.WriteFileResponse()

    async def body():
        yield start
        await begun.wait()
        if ends:
            del api.keys["acme"]
        yield end

    api.one.script["WriteFile"] = write
    api.http.headers.clear()
    reply = await api.http.request(method, path, headers=headers, content=body())
    assert (reply.status_code, bool(late)) == ((401, False) if ends else (200, True))


async def test_an_answer_that_took_long_is_withheld(api, ends):
    async def stat(request):
        if ends:
            del api.keys["acme"]
        return file_pb2.StatFileResponse(info={"owner": "news"})

    api.one.script["StatFile"] = stat
    reply = await api.http.get("/v1/sandboxes/box/files/stat?path=a", headers=ACME)
    assert ("news" in reply.text) != ends


async def test_an_anonymous_connection_ends_when_the_port_is_made_private(api, ends):
    sandbox = sandbox_pb2.Sandbox(id="box", scope="acme", ingress={"public": True})

    async def get(request):
        return sandbox_pb2.GetSandboxResponse(sandbox=sandbox)

    async def tunnel(requests):
        await anext(requests)
        yield tunnel_pb2.OpenTunnelResponse()
        await anext(requests)
        yield tunnel_pb2.OpenTunnelResponse(data=b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n")
        await answered.wait()
        sandbox.ingress.public = not ends
        yield tunnel_pb2.OpenTunnelResponse(data=b"news")

    answered, body = asyncio.Event(), b""
    api.scheduler.script["GetSandbox"], api.one.script["OpenTunnel"] = get, tunnel
    async with api.http.stream("GET", "/", headers={"host": "80-box.localhost"}) as reply:
        answered.set()
        with suppress(httpx.TransportError):
            body = await reply.aread()
    assert (reply.status_code, body) == (200, b"" if ends else b"news")
