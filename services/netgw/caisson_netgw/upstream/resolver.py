"""Turns allowed names into addresses.

It does not use getaddrinfo, whose few threads one sandbox could tie up, and whose search domains
could turn an allowed name into another.
"""

from ipaddress import ip_address

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.resolver

from caisson_lib.policy import Host, PolicyError, parse_host
from caisson_lib.policy.hosts import Address
from caisson_lib.settings.netgw import NetgwSettings, resolver_address
from caisson_netgw.refusal import failed

_LIFETIME_SECONDS = 20


class Resolver:
    def __init__(self, settings: NetgwSettings) -> None:
        try:
            self._fixed = {parse_host(name): at for name, at in settings.hosts.items()}
        except PolicyError as error:
            raise SystemExit(f"Bad setting netgw.hosts: {error.message}") from None
        self._servers = [resolver_address(text) for text in settings.resolvers]
        self._resolver: dns.asyncresolver.Resolver | None = None

    async def addresses(self, host: Host, version: int) -> list[Address]:
        """Those of one version of IP."""
        fixed = self._fixed.get(host, host.address)
        if fixed is not None:
            return [fixed] if fixed.version == version else []
        try:
            answer = await self._configured().resolve(
                dns.name.from_text(host.text),
                "A" if version == 4 else "AAAA",
                raise_on_no_answer=False,
                lifetime=_LIFETIME_SECONDS,
            )
        except dns.resolver.NXDOMAIN:
            return []
        except dns.exception.DNSException as error:
            raise failed(f"The gateway cannot resolve {host} ({type(error).__name__}).") from None
        return [ip_address(record.address) for record in answer.rrset or ()]

    def _configured(self) -> dns.asyncresolver.Resolver:
        if not self._resolver:
            resolver = dns.asyncresolver.Resolver(configure=not self._servers)
            if self._servers:
                resolver.nameservers = [dns.nameserver.Do53Nameserver(*s) for s in self._servers]
            resolver.cache = dns.resolver.LRUCache(4096)
            self._resolver = resolver
        return self._resolver
