"""Channels to workers, which come and go. One that is no longer used is closed."""

from typing import Self

import grpc

from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.channels import ChannelTls, CountedChannel, RenewingChannel
from caisson_lib.rpc.dial import channel_over
from caisson_lib.rpc.transport import Transport

_SWEEP_SECONDS = 300.0


class WorkerChannels:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._tasks = Tasks()
        self._open: dict[str, RenewingChannel] = {}
        self._used: set[str] = set()

    async def __aenter__(self) -> Self:
        self._tasks.every(_SWEEP_SECONDS, self.close_unused)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.__aexit__()
        while self._open:
            await self._open.popitem()[1].close()

    def to(self, address: str) -> grpc.aio.Channel:
        """Cheap, and safe to keep: a call after its connection was closed makes another."""
        target, peer, tls = self._transport.route_to_worker(address)
        return channel_over(lambda: self._current(address, target, tls), peer)

    async def close_unused(self) -> None:
        """Closes those that carry no call, and have begun none since the last time."""
        unused = [a for a, each in self._open.items() if not (a in self._used or each.in_use)]
        self._used.clear()
        # All are taken out first, so that no call can begin on one that waits to be closed.
        for renewing in [self._open.pop(address) for address in unused]:
            await renewing.close()

    def _current(self, address: str, target: str, tls: ChannelTls | None) -> CountedChannel:
        if address not in self._open:
            self._open[address] = RenewingChannel(target, tls, self._tasks)
        self._used.add(address)
        return self._open[address].current()
