"""The `[netgw]` table."""

from ipaddress import IPv4Network, ip_address
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, IPvAnyAddress, IPvAnyNetwork, SecretStr, field_validator

from caisson_lib.settings.section import Section


def resolver_address(text: str) -> tuple[str, int]:
    """Reads `10.0.0.2`, `10.0.0.2:5353`, `fd00::2` or `[fd00::2]:5353`."""
    try:
        return str(ip_address(text)), 53
    except ValueError:
        parts = urlsplit(f"//{text}")
        return str(ip_address(parts.hostname or "")), parts.port or 53


class NetgwSettings(Section):
    # Addresses that sandboxes may reach although they are not public.
    allow_private: tuple[IPvAnyNetwork, ...] = ()
    # Names that resolve without DNS.
    hosts: dict[str, IPvAnyAddress] = Field(default_factory=dict)
    # A PEM file of roots to trust upstream, besides the system's.
    upstream_ca: Path | None = None
    # In place of those in /etc/resolv.conf.
    resolvers: tuple[str, ...] = ()
    # An HTTP proxy that every upstream connection goes through.
    upstream_proxy: SecretStr = SecretStr("")
    # What guests are told that names resolve to. The default looks public to clients that refuse
    # private addresses, and is not in use on the internet.
    stand_in_range: IPv4Network = IPv4Network("11.0.0.0/8")
    max_connections_per_sandbox: int = Field(default=512, ge=1, le=65536)
    # In each direction. 0 is no limit.
    max_mib_per_second_per_sandbox: int = Field(default=500, ge=0, le=10_000)
    # 0 is one for each core.
    max_proxies_per_tenant: int = Field(default=0, ge=0, le=256)
    spare_namespaces: int = Field(default=4, ge=0, le=256)

    @field_validator("resolvers")
    @classmethod
    def _check_resolvers(cls, resolvers: tuple[str, ...]) -> tuple[str, ...]:
        for text in resolvers:
            try:
                resolver_address(text)
            except ValueError:
                raise ValueError(f"write {text!r} as 10.0.0.2 or 10.0.0.2:5353") from None
        return resolvers

    @field_validator("upstream_proxy")
    @classmethod
    def _check_proxy(cls, proxy: SecretStr) -> SecretStr:
        if url := proxy.get_secret_value().strip():
            try:
                parts = urlsplit(url)
                usable = parts.scheme == "http" and parts.hostname and parts.port != 0
            except ValueError:
                usable = False
            if not usable:
                raise ValueError("write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")
        return SecretStr(url)

    @field_validator("stand_in_range")
    @classmethod
    def _check_range(cls, network: IPv4Network) -> IPv4Network:
        reserved = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4")
        if network.prefixlen > 16 or any(network.overlaps(IPv4Network(n)) for n in reserved):
            raise ValueError(f"choose a /16 or larger, outside {', '.join(reserved)}")
        return network
