"""The load generator. It is the same on every route, and checks every response."""

import asyncio
import ssl
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import cast

import httptools
import uvloop

from caisson_bench.gateway import origin
from caisson_bench.gateway.namespaces import Namespace

_PATIENCE_SECONDS = 120
# With fresh memory for each read, page faults would make the client slower than what it measures.
_BUFFER = memoryview(bytearray(256 * 1024))


@dataclass(frozen=True)
class Route:
    """One way to the origin."""

    namespace: Namespace
    address: str
    port: int
    # The roots, in PEM, that verify whatever answers at that address.
    trust: str
    # The secret where the route is direct, and otherwise a placeholder.
    token: str


@dataclass(frozen=True)
class Rate:
    requests: int
    per_second: float


class _Client(asyncio.BufferedProtocol):
    """Sends the next request as soon as the last is answered."""

    def __init__(self, request: bytes, size: int) -> None:
        self._request = request
        self._size = size
        self._parser = httptools.HttpResponseParser(self)
        self._received = 0
        self._answered = 0
        self._deadline = 0.0
        self._done: asyncio.Future[int] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def repeat_until(self, deadline: float) -> asyncio.Future[int]:
        """Makes at least one request, and gives the number answered."""
        self._answered, self._deadline = 0, deadline
        self._done = asyncio.get_running_loop().create_future()
        self._transport.write(self._request)
        return self._done

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._parser.feed_data(_BUFFER[:nbytes])

    def on_body(self, body: bytes) -> None:
        self._received += len(body)

    def on_message_complete(self) -> None:
        status, size, self._received = self._parser.get_status_code(), self._received, 0
        self._answered += 1
        if (status, size) != (200, self._size):
            self._fail(f"got status {status} and {size} bytes, not 200 and {self._size}")
        elif time.perf_counter() < self._deadline:
            self._transport.write(self._request)
        elif self._done and not self._done.done():
            self._done.set_result(self._answered)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("lost its connection")

    def _fail(self, what: str) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(RuntimeError(f"The load generator {what}."))


def drive(route: Route, *, connections: int, seconds: float, large: bool = False) -> Rate:
    """Keeps connections busy. Their handshakes and first requests are not timed."""
    with route.namespace.entered():
        return uvloop.run(_drive(route, connections, seconds, large))


async def _drive(route: Route, connections: int, seconds: float, large: bool) -> Rate:
    path, size = ("/large", origin.LARGE_BYTES) if large else ("/small", origin.SMALL_BYTES)
    request = (
        f"GET {path} HTTP/1.1\r\nHost: {origin.HOST}\r\nUser-Agent: caisson-bench\r\n"
        f"Accept: */*\r\nAuthorization: Bearer {route.token}\r\n\r\n"
    ).encode()
    context = ssl.create_default_context(cadata=route.trust)
    context.set_alpn_protocols(["http/1.1"])
    clients = []
    with ExitStack() as stack:
        async with asyncio.timeout(seconds + _PATIENCE_SECONDS):
            for _ in range(connections):
                transport, client = await asyncio.get_running_loop().create_connection(
                    lambda: _Client(request, size),
                    route.address,
                    route.port,
                    ssl=context,
                    server_hostname=origin.HOST,
                )
                stack.enter_context(closing(transport))
                await client.repeat_until(0)
                clients.append(client)
            start = time.perf_counter()
            counts = await asyncio.gather(*(c.repeat_until(start + seconds) for c in clients))
            return Rate(sum(counts), sum(counts) / (time.perf_counter() - start))
