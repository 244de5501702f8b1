"""caisson.api.v1.TunnelService: joins a call to a TCP connection inside the sandbox."""

import asyncio
import socket
import struct
from contextlib import suppress

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest, OpenTunnelResponse

# The last is what the sandbox's own name resolves to.
_LOOPBACKS = (
    (socket.AF_INET, "127.0.0.1"),
    (socket.AF_INET6, "::1"),
    (socket.AF_INET, "127.0.1.1"),
)
_CONNECT_SECONDS = 30
_READ_BYTES = 128 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def methods() -> Methods:
    return {"caisson.api.v1.TunnelService.OpenTunnel": AsyncMethod(OpenTunnelRequest, _tunnel)}


async def _tunnel(first: OpenTunnelRequest, call: Call) -> None:
    with await _connect(first.port) as connection:
        try:
            await call.send(OpenTunnelResponse())
            async with asyncio.TaskGroup() as both:
                both.create_task(_outwards(connection, call))
                delivery = both.create_task(_inwards(connection, call, first))
            if not delivery.result():
                raise ConnectionResetError
        except BaseException as error:
            # So that the server cannot take what it has had for the whole.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            if isinstance(cause, OSError):
                message = f"The server on port {first.port} reset the connection."
                raise AgentError(errors.PORT_CLOSED, message) from None
            raise cause from None


async def _connect(port: int) -> socket.socket:
    if not port:
        raise AgentError(errors.INVALID_ARGUMENT, "port: name one in the first message.")
    for family, address in _LOOPBACKS:
        with suppress(OSError):
            connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(connection, (address, port))
            except BaseException:
                connection.close()
                raise
            return connection
    raise AgentError(
        errors.PORT_CLOSED,
        f"Nothing in the sandbox accepts connections on port {port}. Start the server, and have "
        "it listen on localhost or on every address.",
    )


async def _outwards(connection: socket.socket, call: Call) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(connection, _READ_BYTES):
        await call.send(OpenTunnelResponse(data=data))
    await call.send(OpenTunnelResponse(last=True))


async def _inwards(connection: socket.socket, call: Call, request: OpenTunnelRequest) -> bool:
    """False if the server stopped listening, whose reply must still get out before that is told."""
    loop = asyncio.get_running_loop()
    try:
        await loop.sock_sendall(connection, request.data)
        while not request.last:
            if (payload := await call.receive()) is None:
                raise AgentError(errors.INVALID_ARGUMENT, "The tunnel ended without `last`.")
            request = OpenTunnelRequest.FromString(payload)
            await loop.sock_sendall(connection, request.data)
    except OSError:
        return False
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
    return True
