"""The worker's network, as far as a proxy may use it: vetted addresses, and the DNS servers."""

import asyncio
import os
import re
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path

from caisson_lib.base.descriptors import writable
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.upstream_proxy import UpstreamProxy
from caisson_lib.policy import vet_address
from caisson_lib.settings.netgw import NetgwSettings, resolver_address
from caisson_netgw.broker.own_addresses import OwnAddresses

_KEEPALIVE_SECONDS = 60
_CONNECT_SECONDS = 15
_ANSWER_SECONDS = 20
_MAX_DNS_MESSAGE = 0xFFFF


def nameservers_in(resolv_conf: str) -> list[tuple[str, int]]:
    """dnspython would bring an HTTP client and its decoders into the root process."""
    found = []
    for address in re.findall(r"^\s*nameserver[ \t]+([^\s#;]+)", resolv_conf, re.MULTILINE):
        with suppress(ValueError):
            found.append((str(ip_address(address)), 53))
    return found


class Outside:
    def __init__(self, settings: NetgwSettings) -> None:
        self._settings = settings
        self._own = OwnAddresses()
        url = settings.upstream_proxy.get_secret_value()
        self._proxy = UpstreamProxy(url) if url else None

    @cached_property
    def resolvers(self) -> list[tuple[str, int]]:
        if self._settings.resolvers:
            return [resolver_address(text) for text in self._settings.resolvers]
        with suppress(OSError):
            if found := nameservers_in(Path("/etc/resolv.conf").read_text(errors="replace")):
                return found
        raise CaissonError(Reason.UNAVAILABLE, "The worker has no DNS server. Set netgw.resolvers.")

    async def vet(self, addresses: Iterable[bytes]) -> None:
        own = await self._own.current()
        for packed in addresses:
            if len(packed) not in (4, 16):
                raise CaissonError(Reason.INVALID_ARGUMENT, "An address has 4 or 16 bytes.")
            if reason := vet_address(ip_address(packed), self._settings.allow_private, own):
                raise CaissonError(Reason.POLICY_REFUSED, reason)

    async def connect(self, address: bytes, port: int) -> socket.socket:
        """To the upstream proxy if there is one, whatever the address. Raises OSError."""
        async with asyncio.timeout(_CONNECT_SECONDS):
            if self._proxy:
                return await _connect_by_name(self._proxy.host, self._proxy.port)
            await self.vet([address])
            if not 0 < port <= 0xFFFF:
                raise CaissonError(Reason.INVALID_ARGUMENT, "A port is from 1 to 65535.")
            return await _connect(str(ip_address(address)), port)

    async def ask_resolver(self, index: int, query: bytes, *, tcp: bool) -> bytes:
        """Raises OSError."""
        if index >= len(self.resolvers) or len(query) > _MAX_DNS_MESSAGE:
            raise CaissonError(Reason.INVALID_ARGUMENT, "No such resolver, or too long a query.")
        loop, kind = asyncio.get_running_loop(), socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM
        async with asyncio.timeout(_ANSWER_SECONDS):
            with await _connect(*self.resolvers[index], kind) as server:
                await loop.sock_sendall(server, len(query).to_bytes(2) + query if tcp else query)
                answer = b""
                while more := await loop.sock_recv(server, _MAX_DNS_MESSAGE):
                    answer += more
                    if not tcp or len(answer) >= 2 + int.from_bytes(answer[:2]):
                        break
                return answer[2:] if tcp else answer


async def _connect_by_name(host: str, port: int) -> socket.socket:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    *first, last = [str(endpoint[0]) for *_, endpoint in found]
    for address in first:
        try:
            return await _connect(address, port)
        except OSError:
            continue
    return await _connect(last, port)


async def _connect(address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """uvloop's sock_connect would send even a numeric address through getaddrinfo."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # A resolver may be `fe80::1%eth0`, and only the long form of an endpoint has that interface.
    endpoint: tuple[object, ...] = address, port
    if "%" in address:
        endpoint = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]
    with ExitStack() as stack:
        connection = stack.enter_context(socket.socket(family, kind | socket.SOCK_NONBLOCK))
        if kind == socket.SOCK_STREAM:
            # Keeps a quiet stream alive through NAT, and notices a host that has gone.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        try:
            connection.connect(endpoint)
        except BlockingIOError:
            await writable(connection.fileno())
            if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None
        stack.pop_all()
    return connection
