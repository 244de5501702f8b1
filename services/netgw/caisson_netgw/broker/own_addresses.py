"""This host's addresses, behind which its own services listen."""

import asyncio
import socket
import time
from ipaddress import ip_address

from pyroute2 import IPRoute

from caisson_lib.policy.hosts import Address

_FRESH_SECONDS = 2


class OwnAddresses:
    def __init__(self) -> None:
        self._addresses: frozenset[Address] = frozenset()
        self._stale_at = 0.0
        self._reading = asyncio.Lock()

    async def current(self) -> frozenset[Address]:
        async with self._reading:
            if time.monotonic() >= self._stale_at:
                self._addresses = await asyncio.to_thread(_read)
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._addresses


def _read() -> frozenset[Address]:
    with IPRoute(groups=0) as netlink:
        return frozenset(
            ip_address(each.get_attr("IFA_LOCAL") or each.get_attr("IFA_ADDRESS"))
            for each in netlink.get_addr()
            if each["family"] in (socket.AF_INET, socket.AF_INET6)
        )
