"""Both listeners under real TLS, on the service's own event loop, while their files are renewed."""

import asyncio
import ssl
import time
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import ip_address
from types import SimpleNamespace

import grpc
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from starlette.responses import Response

from caisson_api.http import tls as api_tls
from caisson_api.http.server import serve_http
from caisson_host.trial.certificates import Authority
from caisson_lib.rpc.serve import serve
from caisson_lib.settings.api import ApiSettings

TIMEOUT = 120
REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Laid out as Kubernetes mounts a Secret."""
    monkeypatch.setattr(api_tls, "POLL_SECONDS", 0.01)
    authority = Authority(tmp_path, "authority")
    for name in ("tls.crt", "tls.key"):
        (tmp_path / name).symlink_to(f"..data/{name}")

    def issue(name):
        key, mark, certificate = authority.issue([name]).read_text().partition("-----BEGIN CERT")
        return {"tls.crt": mark + certificate, "tls.key": key}

    def swap(name):
        (tmp_path / name).mkdir()
        for file, text in issue(name).items():
            (tmp_path / name / file).write_text(text)
        (tmp_path / "..next").symlink_to(name)
        (tmp_path / "..next").replace(tmp_path / "..data")

    swap("first.test")
    settings = ApiSettings(tls_cert=tmp_path / "tls.crt", tls_key=tmp_path / "tls.key")
    return SimpleNamespace(settings=settings, root=authority.root, issue=issue, swap=swap)


class Listeners:
    def __init__(self, root, port, grpc_port):
        self._root, self.port, self.grpc_address = root, port, f"127.0.0.1:{grpc_port}"

    def connect(self, name):
        context = ssl.create_default_context(cafile=self._root)
        return asyncio.open_connection("127.0.0.1", self.port, ssl=context, server_hostname=name)

    async def are(self, name):
        """Whether each of the two has a certificate for this name."""
        try:
            (await self.connect(name))[1].close()
            http = True
        except ssl.SSLCertVerificationError:
            http = False
        options = [("grpc.default_authority", name), ("grpc.use_local_subchannel_pool", 1)]
        credentials = grpc.ssl_channel_credentials(self._root.read_bytes())
        return http, await answers(grpc.aio.secure_channel(self.grpc_address, credentials, options))

    async def become(self, name):
        async with asyncio.timeout(TIMEOUT):
            while await self.are(name) != (True, True):
                await asyncio.sleep(0.02)


async def answers(channel):
    async with channel:
        try:
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        except grpc.RpcError:
            return False
    return True


@asynccontextmanager
async def listening(files, body="hi"):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tls = await enter(api_tls.reloading_tls(files.settings))
        port = await enter(serve_http(Response(body), ip_address("127.0.0.1"), 0, tls.context))
        grpc_port = await enter(serve("127.0.0.1:0", {}, credentials=tls.grpc_credentials()))
        yield Listeners(files.root, port, grpc_port)


def test_a_swapped_link_renews_both_and_cuts_no_connection(files, caplog):
    async def scenario():
        async with listening(files) as both:
            assert await both.are("first.test") == (True, True)
            assert await both.are("second.test") == (False, False)
            reader, writer = await both.connect("first.test")
            files.swap("second.test")
            await both.become("second.test")
            assert await both.are("first.test") == (False, False)
            writer.write(REQUEST)
            await reader.readuntil(b"hi")
            # An idle client answers nothing, and must not hold up the stop.
            writer.transport.pause_reading()
        writer.transport.abort()

    uvloop.run(scenario())
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []


def test_the_old_pair_serves_until_the_new_one_is_whole(files, caplog):
    new, certificate, key = files.issue("new.test"), files.settings.tls_cert, files.settings.tls_key
    steps = [
        (lambda: certificate.write_text(new["tls.crt"][:200]), "not a whole file"),
        (lambda: certificate.write_text(new["tls.crt"]), "is not the key"),
        (key.unlink, "Cannot read api.tls_key"),
    ]

    async def scenario():
        async with listening(files) as both:
            for step, cause in steps:
                step()
                deadline = time.monotonic() + TIMEOUT
                while not any(cause in getattr(each, "error", "") for each in caplog.records):
                    assert time.monotonic() < deadline, cause
                    await asyncio.sleep(0.01)
                assert await both.are("first.test") == (True, True)
            key.write_text(new["tls.key"])
            await both.become("new.test")

    uvloop.run(scenario())
    causes = [each.error for each in caplog.records if hasattr(each, "error")]
    assert sum("Cannot read" in each for each in causes) == 1


def test_neither_port_answers_in_the_clear(files):
    async def scenario():
        async with listening(files) as both:
            reader, writer = await asyncio.open_connection("127.0.0.1", both.port)
            writer.write(REQUEST)
            assert b"HTTP" not in await reader.read()
            writer.close()
            assert not await answers(grpc.aio.insecure_channel(both.grpc_address))
        async with serve("127.0.0.1:0", {}) as port:
            assert await answers(grpc.aio.insecure_channel(f"127.0.0.1:{port}"))

    uvloop.run(scenario())


async def test_a_slow_reader_gets_all_of_a_reply_that_ends_its_connection(files, monkeypatch):
    # In place of the event loop's usual 30 s.
    monkeypatch.setattr(asyncio.constants, "SSL_SHUTDOWN_TIMEOUT", 0.01)
    body = bytes(20 << 20)
    async with listening(files, body) as both:
        reader, writer = await both.connect("first.test")
        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.3)
        assert len(await reader.read()) == len(body)
        writer.transport.abort()


async def test_the_api_does_not_start_in_the_clear_on_a_network():
    with pytest.raises(SystemExit, match="behind_tls_proxy"):
        async with api_tls.reloading_tls(ApiSettings(host="0.0.0.0")):
            pass
    async with api_tls.reloading_tls(ApiSettings(host="0.0.0.0", behind_tls_proxy=True)) as tls:
        assert tls is None
