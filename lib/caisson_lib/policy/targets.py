"""The `host` of a rule: which names or addresses it stands for, and on which ports."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network

from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.hosts import Host, parse_host, split_authority

Network = IPv4Network | IPv6Network

WEB_SCHEMES = {"https": 443, "http": 80, "wss": 443, "ws": 80}
_URL = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?([^/?#]*)(.*)", re.DOTALL)
_CIDR = re.compile(r"([0-9.]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)(/[0-9]{1,3})?")


@dataclass(frozen=True, slots=True)
class Target:
    """A name, the names below one (all names, if it is empty), or a network."""

    name: str = ""
    wildcard: bool = False
    network: Network | None = None
    port: int | None = None
    opaque: bool = False

    @property
    def everywhere(self) -> bool:
        return self.wildcard and not self.name

    @property
    def web_only(self) -> bool:
        """Allows only HTTPS on 443 and HTTP on 80."""
        return self.port is None and not self.opaque and not self.everywhere

    def has_host(self, host: Host) -> bool:
        if host.address is not None:
            return self.network is not None and host.address in self.network
        if self.wildcard:
            return not self.name or host.text.endswith("." + self.name)
        return host.text == self.name

    def has_hosts_of(self, other: "Target") -> bool:
        if other.network is not None:
            return self.network is not None and all(
                address in self.network
                for address in (other.network.network_address, other.network.broadcast_address)
            )
        if other.wildcard:
            return self.wildcard and (other.name == self.name or self.has_host(Host(other.name)))
        return self.has_host(Host(other.name))

    def __str__(self) -> str:
        if self.network is not None:
            if self.port is None:
                return str(self.network)
            host = str(Host(str(self.network.network_address)))
        elif self.wildcard:
            host = f"*.{self.name}" if self.name else "*"
        else:
            # The dot tells a host of one label from a profile.
            host = self.name if "." in self.name or self.port else self.name + "."
        return "tcp://" * self.opaque + host + (f":{self.port}" if self.port else "")


def split_url(text: str) -> tuple[str, str, str]:
    """The lowercase scheme, which may be empty, the authority and the rest."""
    match = _URL.fullmatch(text)
    assert match
    return (match[1] or "").lower(), match[2], match[3]


def parse_target(text: str) -> Target:
    text = text.strip()
    scheme, authority, rest = split_url(text)
    if "@" in authority or ("@" in rest and ":" in authority):
        # What comes before the '@' may be a password, so it is not repeated.
        raise PolicyError(
            "A rule takes no user name or password. Write the host alone, such as github.com, or "
            "tcp://github.com:22 for SSH, and store credentials with `caisson secret set`."
        )
    if text == "*":
        return Target(wildcard=True)
    if (match := _CIDR.fullmatch(text)) and match[2]:
        return _cidr(text)
    if match:
        return _on_port(text, None, opaque=True)
    if re.search(r"[\s,]", authority):
        raise PolicyError(f"{quoted(authority)} has a space or a comma. Give each host on its own.")
    if scheme not in ("", "tcp", *WEB_SCHEMES):
        port_hint = "" if re.search(r":[0-9]+$", authority) else ":PORT"
        raise PolicyError(
            f"Rules know https://, http:// and tcp://, not {quoted(scheme)}. For another protocol "
            f"over TCP, write {quoted(f'tcp://{authority}{port_hint}')}."
        )
    name, port = split_authority(authority)
    if scheme == "tcp" and port is None:
        raise PolicyError(f"A tcp:// rule needs a port. Write {quoted(f'tcp://{name}:PORT')}.")
    target = _on_port(name, port, opaque=scheme == "tcp")
    if target.network is not None and port is None and scheme:
        target = _on_port(name, WEB_SCHEMES[scheme], opaque=True)
    if rest not in ("", "/"):
        path = re.split(r"[?#]", rest)[0].rstrip("/*")
        narrow = f' To narrow it, add paths = ["{path[:120]}"] in a policy file.'
        raise PolicyError(
            f"A rule names a host, with no path or query. Write {target}."
            + (narrow if path and path.isprintable() and not target.opaque else "")
        )
    return target


def _cidr(text: str) -> Target:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise PolicyError(f"{quoted(text)} is not a CIDR, such as 192.0.2.0/24.") from None
    address = parse_host(text.partition("/")[0]).address
    if address is None or address.version != network.version:
        raise PolicyError(f"{quoted(text)} is an IPv4 network in IPv6 form. Write it as IPv4.")
    if address != network.network_address:
        raise PolicyError(
            f"{quoted(text)} has host bits set. Write {network} for the network, or {address} "
            "for the one address."
        )
    return Target(network=network, opaque=True)


def _on_port(name: str, port: int | None, *, opaque: bool) -> Target:
    stem = name.removeprefix("*.")
    if "*" in stem or (stem.startswith(".") and "." in stem[1:]):
        below = stem.rpartition("*")[2].partition(".")[2] or "example.com"
        raise PolicyError(
            f"{quoted(name)} is not a wildcard that rules know. Write {quoted('*.' + below)} for "
            "every name below it, or '*' alone for the public internet."
        )
    host = parse_host(stem)
    if host.address is None:
        return Target(host.text, wildcard=stem != name, port=port, opaque=opaque)
    if stem != name:
        raise PolicyError(f"{quoted(name)} puts a wildcard on an address. Write a CIDR.")
    return Target(network=ip_network(host.address), port=port, opaque=True)
