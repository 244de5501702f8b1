"""Calls token servers. A tenant chooses the URL, so it is vetted as the gateway vets a host."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import httpcore

from caisson_lib.policy import Host, PolicyError, parse_authority, parse_host, vet_address
from caisson_lib.policy.addresses import PUBLIC_NAME, is_local_name
from caisson_lib.policy.hosts import Address
from caisson_lib.rpc.vetted_https import NoTunnel, connection_pool
from caisson_lib.settings.netgw import NetgwSettings, resolver_address
from caisson_vault.model.token_requests import TokenRequest

MAX_ANSWER_BYTES = 256 << 10
_LOOKUP_SECONDS = 5
_TIMEOUTS = {"timeout": {"connect": 10}}


class Unreachable(Exception):
    """Its message is shown to guests, so it quotes nothing that the server sent."""


class TokenClient:
    def __init__(self, settings: NetgwSettings) -> None:
        self._settings = settings

    async def post(self, request: TokenRequest, deadline: float) -> tuple[int, bytes]:
        """Follows no redirect, and asks for no compression. `deadline` is the event loop's time."""
        parts = urlsplit(request.url)
        host, port = parse_authority(parts.netloc, 443)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        url = httpcore.URL(scheme="https", host=host.text, port=port, target=target)
        headers = {"Host": parts.netloc, **request.headers}
        try:
            async with (
                asyncio.timeout_at(deadline),
                await self._pool() as pool,
                pool.stream(
                    "POST",
                    url,
                    headers=[*headers.items()],
                    content=request.body,
                    extensions=_TIMEOUTS,
                ) as response,
            ):
                body = b""
                async for piece in response.aiter_stream():
                    if len(body := body + piece) > MAX_ANSWER_BYTES:
                        raise Unreachable("The token server's answer is longer than 256 KiB.")
                return response.status, body
        except NoTunnel as error:
            raise Unreachable(str(error)) from None
        except (TimeoutError, httpcore.TimeoutException):
            raise Unreachable("The token server did not answer in time.") from None
        except (httpcore.NetworkError, httpcore.ProtocolError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Unreachable(
                    "The token server's certificate is not trusted. An operator can add a root "
                    "with netgw.upstream_ca."
                ) from None
            raise Unreachable("The vault cannot get an answer from the token server.") from None

    async def _pool(self) -> httpcore.AsyncConnectionPool:
        try:
            return await asyncio.to_thread(connection_pool, self._settings, self._vetted)
        except (OSError, ssl.SSLError):
            raise Unreachable("The vault cannot read the file in netgw.upstream_ca.") from None

    async def _vetted(self, host: str, *, for_proxy: bool = False) -> Sequence[str]:
        """All of its addresses must pass. There are none if only the proxy can resolve it."""
        name = parse_host(host)
        addresses = await self._addresses(name)
        for address in addresses:
            if vet_address(address, self._settings.allow_private, _if_own(address)):
                raise Unreachable(
                    "The token server's address is not public, and the operator's "
                    "netgw.allow_private does not list it."
                )
        # Where public names resolve, a name's owner must not escape by answering only the proxy.
        if not addresses and (
            not self._settings.upstream_proxy.get_secret_value()
            or is_local_name(name)
            or await self._addresses(PUBLIC_NAME)
        ):
            raise Unreachable("The vault cannot resolve the token server's name.")
        return list(map(str, addresses))

    async def _addresses(self, host: Host) -> list[Address]:
        try:
            fixed = {parse_host(name): at for name, at in self._settings.hosts.items()}
        except PolicyError as error:
            raise Unreachable(f"Bad setting netgw.hosts: {error.message}") from None
        if (address := fixed.get(host, host.address)) is not None:
            return [address]
        four, six = await asyncio.gather(self._look_up(host, "A"), self._look_up(host, "AAAA"))
        return four + six

    async def _look_up(self, host: Host, kind: str) -> list[Address]:
        """Not by getaddrinfo, whose search domains could turn the name into an inner one."""
        servers = [resolver_address(text) for text in self._settings.resolvers]
        try:
            resolver = dns.asyncresolver.Resolver(configure=not servers)
            if servers:
                resolver.nameservers = [dns.nameserver.Do53Nameserver(*each) for each in servers]
            name = dns.name.from_text(host.text)
            answer = await resolver.resolve(name, kind, lifetime=_LOOKUP_SECONDS)
        except dns.exception.DNSException:
            return []
        return [ip_address(record.to_text()) for record in answer]


def _if_own(address: Address) -> list[Address]:
    """To reach itself, a host picks that same address as the source. This sends no packet."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 443))
            return [ip_address(probe.getsockname()[0])]
    except OSError:
        return []
