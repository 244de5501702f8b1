"""Host names and addresses, parsed once so that each has one spelling."""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

import idna

from caisson_lib.policy.error import PolicyError, quoted

Address = IPv4Address | IPv6Address

_MAX_NAME = 253
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# Resolvers read a name that ends like this as an address: 2130706433, 0x7f.1, 127.1.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}))?")


class Host(NamedTuple):
    """A lowercase ASCII name with no trailing dot, or an address. Make one with `parse_host`."""

    text: str
    address: Address | None = None

    def __str__(self) -> str:
        """As in a URL."""
        return f"[{self.text}]" if ":" in self.text else self.text


@lru_cache(maxsize=4096)
def parse_host(text: str) -> Host:
    if ":" in text:
        return _ipv6(text)
    try:
        name = text.lower() if text.isascii() else idna.encode(text[:1024], uts46=True).decode()
    except UnicodeError:
        raise PolicyError(f"{quoted(text)} is not a valid international host name.") from None
    name = name.removesuffix(".")
    if len(name) > _MAX_NAME or len(text) > 1024 or not _NAME.fullmatch(name):
        raise PolicyError(f"{quoted(text)} is not a host name. Write one such as api.example.com.")
    if not _NUMBER.fullmatch(name.rpartition(".")[2]):
        return Host(name)
    try:
        return Host(name, IPv4Address(name))
    except ValueError:
        raise PolicyError(
            f"{quoted(text)} is an ambiguous address. Write four decimal numbers with no leading "
            "zeros, such as 192.0.2.1."
        ) from None


def _ipv6(text: str) -> Host:
    try:
        address = IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)
    except ValueError:
        raise PolicyError(f"{quoted(text)} is not a host name or an address.") from None
    if address.scope_id:
        raise PolicyError(f"{quoted(text)} names an interface. Remove the part from the '%'.")
    plain = address.ipv4_mapped or address
    return Host(str(plain), plain)


def split_authority(text: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(text)
    if not match or (match[2] and not 0 < int(match[2]) < 65536):
        raise PolicyError(
            f"{quoted(text)} is not a host with an optional port from 1 to 65535, such as "
            "api.example.com:8443 or [2001:db8::1]:8443."
        )
    return match[1], int(match[2]) if match[2] else None


@lru_cache(maxsize=4096)
def parse_authority(text: str, default_port: int) -> tuple[Host, int]:
    """Reads a Host header or an `:authority`."""
    host, port = split_authority(text)
    return parse_host(host), port or default_port
