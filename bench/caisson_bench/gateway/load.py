"""The load generator. It is the same on every route, and checks every response."""

import asyncio
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import httptools
import uvloop

from caisson_bench.gateway import origin
from caisson_bench.gateway.tls_end import TlsEnd
from caisson_bench.harness.namespaces import Namespace
from caisson_lib.policy import parse_host
from caisson_netgw.io.tls import Tls, host_context

_TIMEOUT_SECONDS = 120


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


class _Client(TlsEnd):
    """Sends the next request as soon as the last is answered."""

    def __init__(self, tls: Tls, request: bytes, size: int) -> None:
        super().__init__(tls)
        self._request = request
        self._size = size
        self._parser = httptools.HttpResponseParser(self)
        self._received = 0
        self._answered = 0
        self._deadline = 0.0
        # The first request goes as soon as the handshake allows.
        self.done: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def opened(self) -> None:
        self.send(self._request)

    def repeat_until(self, deadline: float) -> asyncio.Future[int]:
        """Makes at least one request, and gives the number answered."""
        self._answered, self._deadline = 0, deadline
        self.done = asyncio.get_running_loop().create_future()
        self.send(self._request)
        return self.done

    def received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._received += len(body)

    def on_message_complete(self) -> None:
        status, size, self._received = self._parser.get_status_code(), self._received, 0
        self._answered += 1
        if (status, size) != (200, self._size):
            self._fail(f"got status {status} and {size} bytes, not 200 and {self._size}")
        elif time.perf_counter() < self._deadline:
            self.send(self._request)
        elif not self.done.done():
            self.done.set_result(self._answered)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("lost its connection")

    def _fail(self, what: str) -> None:
        if not self.done.done():
            self.done.set_exception(RuntimeError(f"The load generator {what}."))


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
    with tempfile.NamedTemporaryFile("w", buffering=1) as roots:
        roots.write(route.trust)
        context = host_context(Path(roots.name))

    def new_client() -> _Client:
        return _Client(Tls.with_host(context, parse_host(origin.HOST), http2=False), request, size)

    clients = []
    with ExitStack() as stack:
        async with asyncio.timeout(seconds + _TIMEOUT_SECONDS):
            for _ in range(connections):
                transport, client = await asyncio.get_running_loop().create_connection(
                    new_client, route.address, route.port
                )
                stack.enter_context(closing(transport))
                await client.done
                clients.append(client)
            start = time.perf_counter()
            counts = await asyncio.gather(*(c.repeat_until(start + seconds) for c in clients))
            return Rate(sum(counts), sum(counts) / (time.perf_counter() - start))
