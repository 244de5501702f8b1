"""Carries each connection to a local port through a tunnel. It has a thread of its own."""

import asyncio
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from caisson import errors
from caisson._connection import tls
from caisson._connection.endpoint import Endpoint
from caisson._model import rest
from caisson._text import printable
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest

_READ_BYTES = 256 << 10
_RESET_ON_CLOSE = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)


class Forwarder:
    def __init__(
        self,
        endpoint: Endpoint,
        sandbox_id: str,
        port: int,
        local: tuple[str, int],
        on_error: Callable[[errors.CaissonError], object],
    ) -> None:
        self._endpoint = endpoint
        self._path = rest.encode(OpenTunnelRequest(sandbox_id=sandbox_id, port=port)).target
        self._on_error = on_error
        self._tls: dict[str, Any] = {}
        if endpoint.has_tls:
            self._tls["ssl"] = tls.tls_context(endpoint)
        if endpoint.server_name:
            self._tls["server_hostname"] = endpoint.server_name
        family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
        self._listener = socket.create_server(local, family=family)
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Resets the connections that are still open."""
        self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()
        self._loop.close()

    def _run(self) -> None:
        with self._listener, suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    local, _ = await self._loop.sock_accept(self._listener)
                except OSError as error:
                    self._on_error(errors.LimitExceededError(f"Cannot take a connection: {error}."))
                    await asyncio.sleep(1)
                else:
                    connections.create_task(self._carry(local))

    async def _carry(self, local: socket.socket) -> None:
        # Any OSError that gets here is the local program's hanging up.
        with local, suppress(OSError):
            whole = False
            try:
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._splice(local, await self._open())
                whole = True
            except errors.CaissonError as error:
                self._on_error(error)
            finally:
                if not whole:
                    local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    async def _open(self) -> ClientConnection:
        url = self._endpoint.url
        try:
            return await connect(
                f"ws{url.removeprefix('http')}{self._path}",
                additional_headers={"Authorization": f"Bearer {self._endpoint.api_key}"},
                proxy=None if self._endpoint.is_local else True,
                compression=None,
                # The sandbox may have to wake first, and a pong waits behind unread data.
                open_timeout=None,
                ping_timeout=None,
                **self._tls,
            )
        except InvalidStatus as refusal:
            reply = refusal.response
            trace_id = reply.headers.get("X-Trace-Id", "")
            raise rest.decode_error(reply.status_code, bytes(reply.body), trace_id) from None
        except (OSError, WebSocketException) as error:
            raise errors.UnavailableError(self._endpoint.unreachable(error)) from None

    async def _splice(self, local: socket.socket, tunnel: ClientConnection) -> None:
        async def inwards() -> None:
            try:
                while data := await self._loop.sock_recv(local, _READ_BYTES):
                    await tunnel.send(data)
                await tunnel.send(b"")
            except ConnectionClosed:
                pass  # What the sandbox sent before that is still to be delivered.

        async def outwards() -> None:
            try:
                async for data in tunnel:
                    assert isinstance(data, bytes)
                    if data:
                        await self._loop.sock_sendall(local, data)
                    else:
                        local.shutdown(socket.SHUT_WR)
            except ConnectionClosed as closed:
                reason = printable(closed.rcvd.reason) if closed.rcvd else "Caisson hung up."
                raise errors.UnavailableError(f"A connection broke: {reason}") from None

        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(inwards())
                both.create_task(outwards())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            tunnel.transport.abort()
