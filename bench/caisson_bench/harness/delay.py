"""A relay that makes a server seem further away: `python -m ... PORT SOCKET MILLISECONDS`.

It listens on loopback, and holds back what clients send to a Unix socket. SIGUSR2 turns the delay
off and SIGUSR1 on again, so that a baseline goes through the same relay.
"""

import asyncio
import sys
import time
from collections import deque
from dataclasses import dataclass
from signal import SIGINT, SIGUSR1, SIGUSR2
from typing import cast

import uvloop


@dataclass
class Route:
    socket: str
    seconds: float


class _FromServer(asyncio.Protocol):
    def __init__(self, client: asyncio.Transport) -> None:
        self._client = client

    def data_received(self, data: bytes) -> None:
        if not self._client.is_closing():
            self._client.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._client.close()


class FromClient(asyncio.Protocol):
    def __init__(self, route: Route) -> None:
        self._route = route
        self._server: asyncio.Transport | None = None
        # Each with the time at which it is due. Nothing stands for the end.
        self._held: deque[tuple[float, bytes]] = deque()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connecting = asyncio.create_task(self._connect(cast(asyncio.Transport, transport)))

    async def _connect(self, client: asyncio.Transport) -> None:
        connect = asyncio.get_running_loop().create_unix_connection
        try:
            self._server, _ = await connect(lambda: _FromServer(client), self._route.socket)
        except OSError:
            client.close()
        self._pass_on()

    def data_received(self, data: bytes) -> None:
        self._held.append((time.monotonic() + self._route.seconds, data))
        if len(self._held) == 1:
            self._pass_on()

    def connection_lost(self, error: Exception | None) -> None:
        self.data_received(b"")

    def _pass_on(self) -> None:
        while self._held and self._server and not self._server.is_closing():
            # The loop's timers count whole milliseconds, and may fire early.
            if (left := self._held[0][0] - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(max(left, 0.001), self._pass_on)
                return
            if data := self._held.popleft()[1]:
                self._server.write(data)
            else:
                self._server.close()


async def _serve(port: int, socket: str, seconds: float) -> None:
    loop, route, stopped = asyncio.get_running_loop(), Route(socket, seconds), asyncio.Event()
    loop.add_signal_handler(SIGUSR1, setattr, route, "seconds", seconds)
    loop.add_signal_handler(SIGUSR2, setattr, route, "seconds", 0)
    loop.add_signal_handler(SIGINT, stopped.set)
    await loop.create_server(lambda: FromClient(route), "127.0.0.1", port)
    await stopped.wait()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]) / 1000))
