"""Shares one resource among clients in rotation, however many requests each of them sends."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import IPv6Address, IPv6Network, ip_address

from caisson_lib.base.errors import CaissonError, Reason

MAX_WAITING = 256


def client_of(host: str) -> str:
    """One host commonly has a whole /64."""
    try:
        address = ip_address(host)
    except ValueError:
        return ""
    if isinstance(address, IPv6Address):
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return str(address)


class FairQueue:
    """A request calls `enter`, and then holds `resource` for each short piece of its work."""

    def __init__(self, refusal: str) -> None:
        self.resource = asyncio.Lock()
        self._refusal = refusal
        self._queues: dict[str, asyncio.Lock] = {}
        self._waiting = Counter[str]()

    @asynccontextmanager
    async def enter(self, client: str) -> AsyncIterator[None]:
        """Lets one request of each client through at a time."""
        if self._waiting[client] >= MAX_WAITING:
            raise CaissonError(Reason.LIMIT_EXCEEDED, self._refusal)
        self._waiting[client] += 1
        try:
            async with self._queues.setdefault(client, asyncio.Lock()):
                yield
        finally:
            self._waiting[client] -= 1
            if not self._waiting[client]:
                del self._waiting[client], self._queues[client]
