"""Connects to an allowed host, at the very address that was vetted wherever that can be done.

A proxy is asked for a tunnel to that address; if its rules deny that, for one to the name; and if
they deny that too, to forward plain HTTP. Given a name, it resolves it again for itself.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from OpenSSL import SSL

from caisson_lib.model.upstream_proxy import UpstreamProxy
from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.io.stream import Stream
from caisson_netgw.io.tls import Tls, TlsError, Untrusted, host_context
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.refusal import Refusal, failed
from caisson_netgw.upstream.proxy import NoTunnel, open_tunnel
from caisson_netgw.upstream.recent_failures import RecentFailures
from caisson_netgw.upstream.resolver import Resolver
from caisson_netgw.upstream.sockets import Sockets

if TYPE_CHECKING:
    from caisson_proto.netgw.v1.broker_pb2_grpc import BrokerServiceAsyncStub

_ADDRESSES_TRIED = 3
_CONNECT_SECONDS = 15
_HANDSHAKE_SECONDS = 60

# Raises for an address that the policy denies. None is one that only the proxy will know.
Check = Callable[[Address | None], object]


class Dialled(NamedTuple):
    stream: Stream
    # Where it may lead.
    addresses: Sequence[Address | None]
    # Set if the stream ends at the proxy, which expects requests to forward.
    forwarder: UpstreamProxy | None = None


def upstream_roots(settings: NetgwSettings) -> SSL.Context:
    try:
        return host_context(settings.upstream_ca)
    except TlsError as error:
        raise SystemExit(
            f"Bad setting netgw.upstream_ca: cannot read PEM certificates from "
            f"{settings.upstream_ca} ({error})."
        ) from None


class Dialer:
    def __init__(
        self, settings: NetgwSettings, broker: "BrokerServiceAsyncStub", roots: SSL.Context
    ) -> None:
        self.resolver = Resolver(settings, broker)
        self._sockets = Sockets(broker)
        url = settings.upstream_proxy.get_secret_value()
        self._proxy = UpstreamProxy(url) if url else None
        self._denied_tunnels = RecentFailures()
        self._context = roots

    async def dial(
        self, host: Host, port: int, share: FairShare, check: Check, *, plain_http: bool
    ) -> Dialled:
        if not (proxy := self._proxy):
            return await self._dial_address(host, port, share, check)
        if not (
            host.address is not None
            or ("address", host, port) in self._denied_tunnels
            or await self.resolver.only_proxy_resolves(host)
        ):
            with self._unless_denied(("address", host, port)):
                return await self._dial_address(host, port, share, check)
        addresses = await self.vet_name(host, check)
        if not (plain_http and ("name", host, port) in self._denied_tunnels):
            with self._unless_denied(("name", host, port), last=not plain_http):
                return Dialled(await self._tunnel(proxy, f"{host}:{port}", share), addresses)
        return Dialled(await self._reach_proxy(share), addresses, proxy)

    async def vetted(self, host: Host) -> list[Address]:
        """The addresses that `dial` might try, of the first IP version that has any."""
        if self._proxy and await self.resolver.only_proxy_resolves(host):
            return []
        problem: Refusal | None = None
        for version in (4, 6):
            usable = []
            for address in (await self.resolver.addresses(host, version))[:_ADDRESSES_TRIED]:
                try:
                    await self._sockets.vet([address])
                    usable.append(address)
                except Refusal as refusal:
                    problem = problem or refusal
            if usable:
                return usable
        raise problem or failed(f"{host} has no address.")

    async def vet_name(self, host: Host, check: Check = lambda _: None) -> list[Address | None]:
        """Raises unless the proxy may be given the name. It could pick any of the addresses."""
        if await self.resolver.only_proxy_resolves(host):
            request_checks.check_unresolved(host)
            check(None)
            return [None]
        found = [each for v in (4, 6) for each in await self.resolver.addresses(host, v)]
        if not found:
            raise failed(f"{host} has no address.")
        for address in found:
            check(address)
        await self._sockets.vet(found)
        return [*found]

    async def secure(self, stream: Stream, host: Host, *, http2: bool) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await stream.start_tls(Tls.with_host(self._context, host, http2=http2))
        except Untrusted as error:
            raise failed(
                f"The certificate of {host} is not trusted: {error}. "
                "An operator can add a root with upstream_ca."
            ) from None
        except OSError as error:
            cause = str(error) or type(error).__name__
            raise failed(f"The TLS handshake with {host} failed ({cause}).") from None

    async def _dial_address(self, host: Host, port: int, share: FairShare, check: Check) -> Dialled:
        """Tries IPv4 and then IPv6."""
        problem: Refusal | None = None
        for version in (4, 6):
            try:
                addresses = await self.resolver.addresses(host, version)
            except Refusal as refusal:
                raise problem or refusal from None
            permitted, denial = _permitted(addresses[:_ADDRESSES_TRIED], check)
            for address in permitted:
                try:
                    return Dialled(await self._connect(address, port, share), [address])
                except Refusal as refusal:
                    problem = problem or refusal
                except OSError as error:
                    cause = _cause(error)
                    problem = problem or failed(f"Cannot connect to {host}:{port}. {cause}.")
            # A host that is denied by its IPv4 address must not be reached by its IPv6 one.
            if denial:
                raise problem or denial
        raise problem or failed(f"{host} has no address.")

    async def _connect(self, address: Address, port: int, share: FairShare) -> Stream:
        if not self._proxy:
            return await self._sockets.open(address, port, share)
        await self._sockets.vet([address])
        return await self._tunnel(self._proxy, f"{Host(str(address))}:{port}", share)

    async def _reach_proxy(self, share: FairShare) -> Stream:
        try:
            return await self._sockets.open(None, 0, share)
        except OSError as error:
            raise failed(f"Cannot connect to the upstream proxy. {_cause(error)}.") from None

    async def _tunnel(self, proxy: UpstreamProxy, target: str, share: FairShare) -> Stream:
        try:
            stream = await self._reach_proxy(share)
        except Refusal as refusal:
            raise NoTunnel(refusal) from None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await open_tunnel(proxy, stream, target)
        except BaseException as error:
            stream.close()
            if isinstance(error, OSError):
                raise failed(f"The upstream proxy gave no answer for {target}.") from None
            raise
        return stream

    @contextmanager
    def _unless_denied(self, way: tuple[str, Host, int], *, last: bool = False) -> Iterator[None]:
        """After a denial by the proxy's rules, goes on to the next way if there is one."""
        try:
            yield
        except NoTunnel as error:
            if last or not error.denied:
                raise error.refusal from None
            self._denied_tunnels.add(way)


def _permitted(
    addresses: Iterable[Address], check: Callable[[Address], object]
) -> tuple[list[Address], Refusal | None]:
    permitted, denial = [], None
    for address in addresses:
        try:
            check(address)
            permitted.append(address)
        except Refusal as refusal:
            denial = denial or refusal
    return permitted, denial


def _cause(error: OSError) -> str:
    return error.strerror or "No answer"
