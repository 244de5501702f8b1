"""Turns allowed names into addresses.

It does not use getaddrinfo, whose few threads one sandbox could tie up, and whose search domains
could turn an allowed name into another.
"""

import asyncio
import time
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import dns.asyncresolver
import dns.exception
import dns.name
import dns.resolver

from caisson_lib.base.errors import CaissonError
from caisson_lib.policy import Host, PolicyError, parse_host
from caisson_lib.policy.addresses import PUBLIC_NAME
from caisson_lib.policy.hosts import Address
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.policy.refusal import Refusal, failed
from caisson_netgw.upstream.nameserver import BrokeredNameserver
from caisson_netgw.upstream.recent_failures import RecentFailures
from caisson_proto.netgw.v1.broker_pb2 import CountResolversRequest

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub

_LIFETIME_SECONDS = 20
_MAX_TTL_SECONDS = 60
_KEPT = 4096
# Long enough for a second server to answer when the first is dead.
_BRIEF_SECONDS = 3
_MAX_LOOKUPS = 4096


def fixed_addresses(settings: NetgwSettings) -> dict[Host, Address]:
    try:
        return {parse_host(name): at for name, at in settings.hosts.items()}
    except PolicyError as error:
        raise SystemExit(f"Bad setting netgw.hosts: {error.message}") from None


class Resolver:
    def __init__(self, settings: NetgwSettings, broker: "BrokerServiceAsyncStub") -> None:
        self._fixed = fixed_addresses(settings)
        self._broker = broker
        self._resolver: dns.asyncresolver.Resolver | None = None
        # dnspython's own cache would keep a negative answer that has no SOA for ever.
        self._cache: dict[tuple[Host, int], tuple[float, list[Address]]] = {}
        self._sees_public_names = False
        self._unknown = RecentFailures()
        self._lookups: dict[Host, asyncio.Task[bool]] = {}

    async def addresses(self, host: Host, version: int) -> list[Address]:
        """Those of one version of IP."""
        fixed = self._fixed.get(host, host.address)
        if fixed is not None:
            return [fixed] if fixed.version == version else []
        expiry, addresses = self._cache.get((host, version), (0, []))
        if time.monotonic() >= expiry:
            ttl, records = await self.records(host.text, "A" if version == 4 else "AAAA")
            addresses = [ip_address(record.address) for record in records]
            self._cache.pop((host, version), None)
            self._cache[host, version] = time.monotonic() + ttl, addresses
            if len(self._cache) > _KEPT:
                del self._cache[next(iter(self._cache))]
        return addresses

    async def only_proxy_resolves(self, host: Host) -> bool:
        """Whether this worker can resolve neither the name nor public names at all.

        Where it can, a name's owner must not escape vetting by answering only the proxy.
        """
        if self._sees_public_names or host.address is not None or host in self._fixed:
            return False
        public, known = await asyncio.gather(self._knows(PUBLIC_NAME), self._knows(host))
        self._sees_public_names |= public
        return not (self._sees_public_names or known)

    async def _knows(self, host: Host) -> bool:
        """A name that failed lately is not waited for, but an answer still counts for next time."""
        if host not in self._lookups and len(self._lookups) < _MAX_LOOKUPS:
            self._lookups[host] = asyncio.create_task(self._look_up(host))
        if host in self._unknown:
            return False
        if not (lookup := self._lookups.get(host)):
            raise failed("The gateway has too many names to resolve. Try again.")
        await asyncio.wait([lookup], timeout=_BRIEF_SECONDS)
        if lookup.done() and lookup.result():
            return True
        self._unknown.add(host)
        return False

    async def _look_up(self, host: Host) -> bool:
        try:
            if known := bool(await self.addresses(host, 4) or await self.addresses(host, 6)):
                self._unknown.discard(host)
            return known
        except Refusal:
            return False
        finally:
            del self._lookups[host]

    async def records(self, name: str, kind: str) -> tuple[int, list[Any]]:
        """How many seconds they hold, and dnspython's records of that type. Not cached."""
        try:
            answer = await (await self._configured()).resolve(
                dns.name.from_text(name), kind, raise_on_no_answer=False, lifetime=_LIFETIME_SECONDS
            )
        except CaissonError as error:
            raise failed(error.message) from None
        except dns.resolver.NXDOMAIN:
            return 0, []
        except dns.exception.DNSException as error:
            raise failed(f"The gateway cannot resolve {name} ({type(error).__name__}).") from None
        if not answer.rrset:
            return 0, []
        return min(answer.chaining_result.minimum_ttl, _MAX_TTL_SECONDS), list(answer.rrset)

    async def _configured(self) -> dns.asyncresolver.Resolver:
        if not self._resolver:
            count = (await self._broker.CountResolvers(CountResolversRequest())).count
            self._resolver = dns.asyncresolver.Resolver(configure=False)
            self._resolver.nameservers = [BrokeredNameserver(self._broker, i) for i in range(count)]
        return self._resolver
