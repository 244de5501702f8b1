"""Serves `/metrics` and `/ready`. It takes no key, so it bounds what a peer can make it do."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import h11

from caisson_lib.base.tasks import Tasks
from caisson_lib.observability.readiness import is_ready

MAX_CONNECTIONS = 32
TIMEOUT_SECONDS = 10.0
FRESH_SECONDS = 0.5
_MAX_HEAD_BYTES = 16384
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_HELP = b"Use GET /metrics, or GET /ready.\n"
_BODIES = {HTTPStatus.NO_CONTENT: b"", HTTPStatus.SERVICE_UNAVAILABLE: b"Not ready. See the log.\n"}

Render = Callable[[], Awaitable[bytes]]


class _Page:
    """Scrapes that come together share one rendering."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._lock = asyncio.Lock()
        self._text = b""
        self._made = -math.inf

    async def text(self) -> bytes:
        async with self._lock:
            if time.monotonic() - self._made > FRESH_SECONDS:
                self._text = await self._render()
                self._made = time.monotonic()
            return self._text


def status_for(head: bytes) -> HTTPStatus:
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(head)
    try:
        request = parser.next_event()
    except h11.RemoteProtocolError:
        return HTTPStatus.BAD_REQUEST
    if not isinstance(request, h11.Request):
        return HTTPStatus.BAD_REQUEST
    asked = request.method, request.target.partition(b"?")[0]
    if asked == (b"GET", b"/ready"):
        return HTTPStatus.NO_CONTENT if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.OK if asked == (b"GET", b"/metrics") else HTTPStatus.NOT_FOUND


async def _answer(page: _Page, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status = status_for(await reader.readuntil(b"\r\n\r\n"))
                body = await page.text() if status == HTTPStatus.OK else _BODIES.get(status, _HELP)
                length = f"content-length: {len(body)}\r\n" if body else ""
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: {_TEXT}\r\n"
                    f"{length}connection: close\r\n\r\n"
                )
                if not writer.is_closing():
                    writer.write(head.encode() + body)
                writer.close()
                await writer.wait_closed()
    finally:
        writer.transport.abort()


@asynccontextmanager
async def serve_metrics(host: str, port: int, render: Render) -> AsyncIterator[int]:
    """Serves until the block ends, and gives the port."""
    page, answering = _Page(render), list[asyncio.Task[None]]()
    async with Tasks() as tasks:

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            answering[:] = [task for task in answering if not task.done()]
            if len(answering) >= MAX_CONNECTIONS:
                writer.transport.abort()
            else:
                answering.append(tasks.spawn(_answer(page, reader, writer)))

        try:
            server = await asyncio.start_server(accept, host, port, limit=_MAX_HEAD_BYTES)
        except OSError as error:
            raise SystemExit(
                f"Cannot serve metrics on port {port} of {host}: {os.strerror(error.errno or 0)}. "
                "Choose another metrics.host or metrics.port, or stop what uses it."
            ) from None
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
