"""Connects to an allowed host, at the very address that was vetted."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable

from caisson_lib.policy import Host
from caisson_lib.policy.hosts import Address
from caisson_lib.settings.netgw import NetgwSettings
from caisson_netgw import guards
from caisson_netgw.refusal import Refusal, failed
from caisson_netgw.share import Share
from caisson_netgw.stream import Stream
from caisson_netgw.tls import Tls, TlsError, Untrusted, host_context
from caisson_netgw.upstream.own_addresses import OwnAddresses
from caisson_netgw.upstream.proxy import Proxy
from caisson_netgw.upstream.resolver import Resolver

_ADDRESSES_TRIED = 3
_CONNECT_SECONDS = 15
_HANDSHAKE_SECONDS = 60
_KEEPALIVE_SECONDS = 60


class Dialer:
    def __init__(self, settings: NetgwSettings) -> None:
        self._allow_private = settings.allow_private
        self._resolver = Resolver(settings)
        self._own = OwnAddresses()
        url = settings.upstream_proxy.get_secret_value()
        self._proxy = Proxy(url) if url else None
        try:
            self._context = host_context(settings.upstream_ca)
        except TlsError as error:
            raise SystemExit(
                f"Bad setting netgw.upstream_ca: cannot read PEM certificates from "
                f"{settings.upstream_ca} ({error})."
            ) from None

    async def dial(
        self, host: Host, port: int, share: Share, check: Callable[[Address], object]
    ) -> tuple[Stream, Address]:
        """Tries IPv4 and then IPv6. `check` raises for an address that the policy denies."""
        problem: Refusal | None = None
        for version in (4, 6):
            try:
                addresses = await self._resolver.addresses(host, version)
            except Refusal as refusal:
                raise problem or refusal from None
            permitted, denial = _permitted(addresses[:_ADDRESSES_TRIED], check)
            for address in permitted:
                try:
                    guards.check_address(address, self._allow_private, await self._own.current())
                    return await self._connect(address, port, share), address
                except Refusal as refusal:
                    problem = problem or refusal
                except OSError as error:
                    cause = _cause(error)
                    problem = problem or failed(f"Cannot connect to {host}:{port}. {cause}.")
            # A host that is denied by its IPv4 address must not be reached by its IPv6 one.
            if denial:
                raise problem or denial
        raise problem or failed(f"{host} has no address.")

    async def vetted(self, host: Host) -> list[Address]:
        """The addresses that `dial` might try, of the first IP version that has any."""
        problem: Refusal | None = None
        for version in (4, 6):
            usable = []
            for address in (await self._resolver.addresses(host, version))[:_ADDRESSES_TRIED]:
                try:
                    guards.check_address(address, self._allow_private, await self._own.current())
                    usable.append(address)
                except Refusal as refusal:
                    problem = problem or refusal
            if usable:
                return usable
        raise problem or failed(f"{host} has no address.")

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

    async def _connect(self, address: Address, port: int, share: Share) -> Stream:
        async with asyncio.timeout(_CONNECT_SECONDS):
            if not self._proxy:
                family = socket.AF_INET if address.version == 4 else socket.AF_INET6
                return await _open(family, (str(address), port), share)
            try:
                stream = await _open_named(self._proxy.host, self._proxy.port, share)
            except OSError as error:
                raise failed(f"Cannot connect to the upstream proxy. {_cause(error)}.") from None
            try:
                await self._proxy.open_tunnel(stream, address, port)
            except BaseException:
                stream.close()
                raise
            return stream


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


async def _open_named(host: str, port: int, share: Share) -> Stream:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, endpoint in found[:-1]:
        try:
            return await _open(family, endpoint, share)
        except OSError:
            continue
    return await _open(found[-1][0], found[-1][4], share)


async def _open(family: int, endpoint: tuple[object, ...], share: Share) -> Stream:
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # Keeps a quiet stream alive through NAT, and notices a host that has gone.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        await _established(connection, endpoint)
        return Stream(connection, share, to_host=True)
    except BaseException:
        connection.close()
        raise


async def _established(connection: socket.socket, endpoint: tuple[object, ...]) -> None:
    """uvloop's sock_connect would send even a numeric address through getaddrinfo."""
    loop = asyncio.get_running_loop()
    try:
        connection.connect(endpoint)
    except BlockingIOError:
        writable = asyncio.Event()
        loop.add_writer(connection.fileno(), writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(connection.fileno())
        if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code)) from None
