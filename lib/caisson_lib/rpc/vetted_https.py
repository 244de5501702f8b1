"""HTTPS from a service itself, to hosts that a tenant chose and that have been vetted.

Every connection is made here, so a redirect or a token service is held to the same rule.
"""

import re
import ssl
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import httpcore

from caisson_lib.model.upstream_proxy import ERROR_HEADER, UpstreamProxy, is_denial
from caisson_lib.policy import Host, parse_host
from caisson_lib.settings.netgw import NetgwSettings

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
    url = settings.upstream_proxy.get_secret_value()
    network = _CheckedBackend(resolve, UpstreamProxy(url) if url else None)
    return httpcore.AsyncConnectionPool(ssl_context=context, network_backend=network)


class _CheckedBackend(httpcore.AsyncNetworkBackend):
    """Like the gateway, it gives a proxy the name only where the vetted address will not do."""

    def __init__(self, resolve: Resolve, proxy: UpstreamProxy | None) -> None:
        self._resolve = resolve
        self._proxy = proxy
        self._network = httpcore.AnyIOBackend()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        if addresses := await self._resolve(host):
            try:
                return await self._connect_any(addresses, port, timeout)
            except NoTunnel as error:
                if not is_denial(error.status):
                    raise
        if not self._proxy:
            raise httpcore.ConnectError("netgw has an upstream_proxy, and the vmm has none")
        await self._resolve(host, for_proxy=True)
        return await self._tunnel(self._proxy, f"{parse_host(host)}:{port}", timeout)

    async def _connect_any(
        self, addresses: Sequence[str], port: int, timeout: float | None
    ) -> httpcore.AsyncNetworkStream:
        *first, last = addresses
        for address in first:
            try:
                return await self._connect(address, port, timeout)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
            except NoTunnel as error:
                if error.status < 500:
                    raise
        return await self._connect(last, port, timeout)

    async def _connect(
        self, address: str, port: int, timeout: float | None
    ) -> httpcore.AsyncNetworkStream:
        if self._proxy:
            return await self._tunnel(self._proxy, f"{Host(address)}:{port}", timeout)
        return await self._network.connect_tcp(address, port, timeout)

    async def _tunnel(
        self, proxy: UpstreamProxy, target: str, timeout: float | None
    ) -> httpcore.AsyncNetworkStream:
        head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode()
        if proxy.authorization:
            head += b"Proxy-Authorization: %s\r\n" % proxy.authorization
        try:
            stream = await self._network.connect_tcp(proxy.host, proxy.port, timeout)
        except (httpcore.ConnectError, httpcore.ConnectTimeout):
            raise NoTunnel("Cannot connect to the proxy in netgw.upstream_proxy.") from None
        try:
            await stream.write(head + b"\r\n", timeout)
            reply = b""
            while b"\r\n\r\n" not in reply and len(reply) < _MAX_PROXY_REPLY_BYTES:
                if not (more := await stream.read(_MAX_PROXY_REPLY_BYTES, timeout)):
                    break
                reply += more
            _check_reply(proxy, target, reply)
        except BaseException:
            await stream.aclose()
            raise
        return stream


def _check_reply(proxy: UpstreamProxy, target: str, reply: bytes) -> None:
    if not (line := _STATUS.match(reply)):
        raise NoTunnel(f"The upstream proxy gave no answer in HTTP for {target}.")
    if not 200 <= (status := int(line[1])) < 300:
        error = _ERROR.search(reply)
        raise NoTunnel(proxy.explain(target, status, error[1] if error else b""), status)
