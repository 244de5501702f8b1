"""HTTPS from a service itself, to hosts that a tenant chose and that have been vetted.

Every connection is made here, so a redirect or a token service is held to the same rule.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import anyio.abc
import httpcore
from httpcore._backends.anyio import AnyIOStream

from caisson_lib.model.upstream_proxy import ERROR_HEADER, UpstreamProxy, is_denial
from caisson_lib.policy import Host, parse_host
from caisson_lib.settings.netgw import NetgwSettings

_SECONDS = 30
_MAX_PROXY_REPLY_BYTES = 16384
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_ERROR = re.compile(rb"\n%s:([^\r\n]*)" % ERROR_HEADER, re.IGNORECASE)


class Resolve(Protocol):
    async def __call__(self, host: str, *, for_proxy: bool = False) -> Sequence[str]:
        """As netgw's ResolveHost. Raises if the host may not be reached."""


class NoTunnel(httpcore.ProxyError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def connection_pool(settings: NetgwSettings, resolve: Resolve) -> httpcore.AsyncConnectionPool:
    context = ssl.create_default_context()
    if settings.upstream_ca:
        context.load_verify_locations(settings.upstream_ca)
    network = _CheckedBackend(Dialer(settings, resolve))
    return httpcore.AsyncConnectionPool(ssl_context=context, network_backend=network)


class _CheckedBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, dialer: "Dialer") -> None:
        self._dialer = dialer

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            connection = await self._dialer.connect(host, port, timeout or _SECONDS)
            return AnyIOStream(await anyio.abc.SocketStream.from_socket(connection))
        except TimeoutError as error:
            raise httpcore.ConnectTimeout(error) from None
        # anyio raises the second for a connection that was reset at once.
        except (OSError, ValueError) as error:
            raise httpcore.ConnectError(error) from None


class Dialer:
    """Like the gateway, it gives a proxy the name only where the vetted address will not do."""

    def __init__(self, settings: NetgwSettings, resolve: Resolve) -> None:
        url = settings.upstream_proxy.get_secret_value()
        self._resolve = resolve
        self._proxy = UpstreamProxy(url) if url else None

    async def connect(self, host: str, port: int, seconds: float = _SECONDS) -> socket.socket:
        """Raises NoTunnel or OSError. The time is for each attempt."""
        if addresses := await self._resolve(host):
            try:
                return await self._connect_any(addresses, port, seconds)
            except NoTunnel as error:
                if not is_denial(error.status):
                    raise
        if not self._proxy:
            raise NoTunnel("netgw has an upstream_proxy, and this service has none.")
        await self._resolve(host, for_proxy=True)
        return await _tunnel(self._proxy, f"{parse_host(host)}:{port}", seconds)

    async def _connect_any(
        self, addresses: Sequence[str], port: int, seconds: float
    ) -> socket.socket:
        *first, last = addresses
        for address in first:
            try:
                return await self._connect(address, port, seconds)
            except OSError:
                continue
            except NoTunnel as error:
                if error.status < 500:
                    raise
        return await self._connect(last, port, seconds)

    async def _connect(self, address: str, port: int, seconds: float) -> socket.socket:
        if self._proxy:
            return await _tunnel(self._proxy, f"{Host(address)}:{port}", seconds)
        return await _open(address, port, seconds)


async def _open(host: str, port: int, seconds: float) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError()
    for family, kind, _, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        connection = socket.socket(family, kind)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(seconds):
                await loop.sock_connect(connection, address)
            return connection
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failure = error
    raise failure


async def _tunnel(proxy: UpstreamProxy, target: str, seconds: float) -> socket.socket:
    loop, reply = asyncio.get_running_loop(), b""
    head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode()
    if proxy.authorization:
        head += b"Proxy-Authorization: %s\r\n" % proxy.authorization
    try:
        connection = await _open(proxy.host, proxy.port, seconds)
    except OSError:
        raise NoTunnel("Cannot connect to the proxy in netgw.upstream_proxy.") from None
    try:
        async with asyncio.timeout(seconds):
            await loop.sock_sendall(connection, head + b"\r\n")
            while b"\r\n\r\n" not in reply and len(reply) < _MAX_PROXY_REPLY_BYTES:
                if not (more := await loop.sock_recv(connection, _MAX_PROXY_REPLY_BYTES)):
                    break
                reply += more
        _check_reply(proxy, target, reply)
    except BaseException:
        connection.close()
        raise
    return connection


def _check_reply(proxy: UpstreamProxy, target: str, reply: bytes) -> None:
    if not (line := _STATUS.match(reply)):
        raise NoTunnel(f"The upstream proxy gave no answer in HTTP for {target}.")
    if not 200 <= (status := int(line[1])) < 300:
        error = _ERROR.search(reply)
        raise NoTunnel(proxy.explain(target, status, error[1] if error else b""), status)
