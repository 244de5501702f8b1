"""An ASGI extension with which an application takes over a request that asks for a WebSocket.

ASGI's own WebSockets pass whole messages, which would make the api buffer what guests send.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing

from starlette.types import Scope

EXTENSION = "caisson.upgrade"
Headers = Iterable[tuple[bytes, bytes]]
# Detaches the connection from HTTP, and gives it with what has arrived since the request.
Detach = Callable[[], tuple[asyncio.Transport, bytes]]

_READ_BYTES = 256 << 10
_KEEP_ALIVE_SECONDS = 60


class UpgradedConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        return await self._reader.read(_READ_BYTES)

    async def write(self, data: bytes) -> None:
        """No bytes end this direction, or both under TLS, which asyncio cannot half close."""
        if self._writer.is_closing():
            raise ConnectionResetError
        if data:
            self._writer.write(data)
            await self._writer.drain()
        elif self._writer.can_write_eof():
            self._writer.write_eof()
        else:
            self._writer.close()


def can_upgrade(scope: Scope) -> bool:
    return EXTENSION in scope.get("extensions", ())


@asynccontextmanager
async def upgrade(scope: Scope, headers: Headers) -> AsyncIterator[UpgradedConnection]:
    """Answers 101, and closes the connection after the block. A lost one is a ConnectionError."""
    detach: Detach = scope["extensions"][EXTENSION]
    transport, early = detach()
    # A client that vanishes would otherwise keep its sandbox awake for good.
    connection = transport.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)
    reader = asyncio.StreamReader(_READ_BYTES)
    reader.feed_data(early)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    transport.resume_reading()
    writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
    with closing(writer):
        fields = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket"), *headers]
        lines = b"".join(b"%b: %b\r\n" % field for field in fields)
        writer.write(b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % lines)
        yield UpgradedConnection(reader, writer)
