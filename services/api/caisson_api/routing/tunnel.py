"""A TCP connection into a sandbox, for front ends."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager

from caisson_api.routing.router import Router
from caisson_lib.base.tasks import concurrently
from caisson_proto.api.v1.tunnel_pb2 import OpenTunnelRequest, OpenTunnelResponse

PIECE_BYTES = 256 << 10


class Tunnel:
    """One task may read while another writes. Only the reader learns of a failure."""

    def __init__(self, router: Router, first: OpenTunnelRequest) -> None:
        self._outgoing = asyncio.Queue[OpenTunnelRequest](1)
        self._outgoing.put_nowait(first)
        self._drained = False
        self.responses: AsyncGenerator[OpenTunnelResponse, None] = router.bidi(self._requests())

    async def read(self) -> bytes:
        """Empty once the server has finished sending."""
        while not self._drained:
            response = await anext(self.responses, OpenTunnelResponse(last=True))
            self._drained = response.last
            if response.data:
                return response.data
        return b""

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            await self._outgoing.put(OpenTunnelRequest(data=data[start : start + PIECE_BYTES]))

    async def splice(
        self,
        read: Callable[[], Awaitable[bytes]],
        write: Callable[[bytes], Awaitable[None]],
        watch: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Copies both ways until both have ended. To `read` and `write`, no bytes mean the end.

        `watch` follows the end of `read`, and raises if the client goes.
        """

        async def inwards() -> None:
            while data := await read():
                await self.write(data)
            await self._outgoing.put(OpenTunnelRequest(last=True))
            if watch:
                await watch()

        async with concurrently(inwards()):
            while data := await self.read():
                await write(data)
            await write(b"")
            # The call ends once the guest has had all that was sent.
            await anext(self.responses, None)

    async def _requests(self) -> AsyncIterator[OpenTunnelRequest]:
        while True:
            yield await self._outgoing.get()


@asynccontextmanager
async def open_tunnel(router: Router, sandbox_id: str, port: int) -> AsyncIterator[Tunnel]:
    """Leaving the block resets a connection that has not ended."""
    tunnel = Tunnel(router, OpenTunnelRequest(sandbox_id=sandbox_id, port=port))
    async with aclosing(tunnel.responses):
        await anext(tunnel.responses, None)
        yield tunnel
