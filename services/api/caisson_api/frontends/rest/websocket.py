"""OpenTunnel over HTTP: a WebSocket of binary messages, where an empty one ends a direction."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Scope
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import OPEN, SERVER, Protocol
from websockets.utils import accept_key

from caisson_api.http.upgrade import UpgradedConnection, can_upgrade, upgrade
from caisson_api.routing.router import Router
from caisson_api.routing.tunnel import open_tunnel
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest

_MAX_MESSAGE_BYTES = 1 << 20
_MAX_REASON_BYTES = 120
_LINGER_SECONDS = 60


async def serve_tunnel(router: Router, request: OpenTunnelRequest, scope: Scope) -> None:
    headers = Headers(scope=scope)
    key = headers.get("sec-websocket-key")
    if not (can_upgrade(scope) and key and headers.get("sec-websocket-version") == "13"):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            "This route is a WebSocket, and `caisson forward` is its client. A proxy in between "
            "must speak HTTP/1.1, and pass on the headers Upgrade and Connection.",
        )
    accepted = [(b"sec-websocket-accept", accept_key(key).encode())]
    async with open_tunnel(router, request.sandbox_id, request.port) as tunnel:
        with suppress(ConnectionError):
            async with upgrade(scope, accepted) as connection:
                socket = _WebSocket(connection)
                try:
                    await tunnel.splice(socket.read, socket.write, socket.watch)
                except CaissonError as error:
                    await socket.close(CloseCode.INTERNAL_ERROR, error.message)
                else:
                    await socket.close(CloseCode.NORMAL_CLOSURE)


class _WebSocket:
    def __init__(self, connection: UpgradedConnection) -> None:
        self._connection = connection
        self._protocol = Protocol(SERVER, state=OPEN, max_size=_MAX_MESSAGE_BYTES)
        self._finished = False

    async def read(self) -> bytes:
        while not self._finished:
            if data := await self._receive():
                return data
        return b""

    async def watch(self) -> None:
        while True:
            await self._receive()

    async def write(self, data: bytes) -> None:
        self._require_open()
        self._protocol.send_binary(data)
        await self._flush()

    async def close(self, code: int, reason: str = "") -> None:
        self._require_open()
        self._protocol.send_close(code, reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore"))
        await self._flush()
        # A ping that met a closed socket would reset it, and lose what has yet to be read. Even
        # half a close must wait for the client's own, since TLS and proxies make it a whole one.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self._protocol.close_rcvd and (arrived := await self._connection.read()):
                    self._protocol.receive_data(arrived)
                    self._protocol.events_received()
                    self._protocol.data_to_send()

    async def _receive(self) -> bytes:
        if not (arrived := await self._connection.read()):
            raise ConnectionResetError
        self._protocol.receive_data(arrived)
        data = bytearray()
        for frame in self._protocol.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode is Opcode.TEXT:
                self._protocol.fail(CloseCode.UNSUPPORTED_DATA, "send binary messages")
            elif frame.opcode in (Opcode.BINARY, Opcode.CONT):
                data += frame.data
                self._finished |= frame.opcode is Opcode.BINARY and frame.fin and not frame.data
        await self._flush()
        self._require_open()
        return bytes(data)

    async def _flush(self) -> None:
        if data := b"".join(self._protocol.data_to_send()):
            await self._connection.write(data)

    def _require_open(self) -> None:
        if self._protocol.state is not OPEN:
            raise ConnectionResetError
