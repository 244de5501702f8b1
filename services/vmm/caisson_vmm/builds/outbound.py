"""HTTPS from the worker itself, to addresses that the gateway has vetted.

Every connection is made here, so a redirect or a token service is held to the same rule.
"""

import base64
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import httpcore

from caisson_lib.policy import Host
from caisson_lib.settings.netgw import NetgwSettings

# Gives a host's addresses, or raises if none may be used.
Resolve = Callable[[str], Awaitable[Sequence[str]]]
_MAX_PROXY_REPLY_BYTES = 16384


def connection_pool(settings: NetgwSettings, resolve: Resolve) -> httpcore.AsyncConnectionPool:
    context = ssl.create_default_context()
    if settings.upstream_ca:
        context.load_verify_locations(settings.upstream_ca)
    network = _Vetted(resolve, settings.upstream_proxy.get_secret_value())
    return httpcore.AsyncConnectionPool(ssl_context=context, network_backend=network)


class _Vetted(httpcore.AsyncNetworkBackend):
    def __init__(self, resolve: Resolve, proxy: str) -> None:
        self._resolve = resolve
        self._proxy = urlsplit(proxy)
        self._network = httpcore.AnyIOBackend()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        *first, last = await self._resolve(host)
        for address in first:
            try:
                return await self._connect(address, port, timeout)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
        return await self._connect(last, port, timeout)

    async def _connect(
        self, address: str, port: int, timeout: float | None
    ) -> httpcore.AsyncNetworkStream:
        proxy = self._proxy
        if not proxy.hostname:
            return await self._network.connect_tcp(address, port, timeout)
        # httpcore's own tunnel would give the proxy the name, to resolve as it likes.
        target = f"{Host(address)}:{port}"
        head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
        if proxy.username is not None:
            login = base64.b64encode(unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}"))
            head += f"Proxy-Authorization: Basic {login.decode()}\r\n"
        stream = await self._network.connect_tcp(proxy.hostname, proxy.port or 80, timeout)
        try:
            await stream.write(f"{head}\r\n".encode(), timeout)
            reply = b""
            while b"\r\n\r\n" not in reply and len(reply) < _MAX_PROXY_REPLY_BYTES:
                if not (more := await stream.read(_MAX_PROXY_REPLY_BYTES, timeout)):
                    break
                reply += more
            if not reply.partition(b" ")[2].startswith(b"2"):
                raise httpcore.ConnectError("the upstream proxy refused the connection")
        except BaseException:
            await stream.aclose()
            raise
        return stream
