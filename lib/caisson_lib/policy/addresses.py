"""Which addresses the gateway may dial.

The ranges follow IANA's special-purpose registries. `is_global` is not used, since its answers
differ between Python's patch releases.
"""

from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network

from caisson_lib.policy.hosts import Address, Host
from caisson_lib.policy.targets import Network

_SPECIAL = [
    (ip_network(cidr), kind)
    for kind, cidrs in {
        "a loopback": "127.0.0.0/8 ::1/128",
        "a private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10",
        "a link-local": "169.254.0.0/16 fe80::/10",
        "a carrier-grade NAT": "100.64.0.0/10",
        "a multicast": "224.0.0.0/4 ff00::/8",
        "a documentation": "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20",
        "a reserved": "0.0.0.0/8 192.0.0.0/24 192.88.99.0/24 198.18.0.0/15 240.0.0.0/4 2001::/23",
        # Azure's host agent, which lies outside every reserved range.
        "a cloud platform's": "168.63.129.16/32",
    }.items()
    for cidr in cidrs.split()
]
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_ISATAP_MARKS = (0x00005EFE, 0x02005EFE)
# Top-level names that are reserved for local use, or that sites commonly use so.
_LOCAL_DOMAINS = {
    *("arpa", "consul", "corp", "home", "internal", "intranet", "lan"),
    *("local", "localdomain", "localhost", "private", "svc"),
}
# A name that any resolver with a view of the internet knows.
PUBLIC_NAME = Host("a.root-servers.net")


def vet_address(
    address: Address, allow_private: Sequence[Network] = (), own: Collection[Address] = ()
) -> str | None:
    """The reason to refuse an address, or None. `own` holds the host's own addresses."""
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or IPv6Address(int(address))
    if any(address in network for network in allow_private):
        return None
    if kind := _kind(address, own):
        return f"{address} is {kind} address, and the operator's allow_private does not list it."
    if (inner := embedded_address(address)) is not None:
        return vet_address(inner, allow_private, own)
    return None


def is_local_name(host: Host) -> bool:
    """Whether it can only be a name on the site's own network."""
    above, _, top = host.text.rpartition(".")
    return not above or top in _LOCAL_DOMAINS


def _kind(address: Address, own: Collection[Address]) -> str | None:
    for network, kind in _SPECIAL:
        if address in network:
            return kind
    if address in own:
        return "this host's own"
    if address.version == 6 and address not in _GLOBAL_UNICAST and address not in _NAT64:
        return "a reserved"
    return None


def embedded_address(address: Address) -> IPv4Address | None:
    """The IPv4 address that an IPv6 one leads to, through 6to4, NAT64 or ISATAP."""
    if isinstance(address, IPv4Address):
        return None
    if address.sixtofour is not None:
        return address.sixtofour
    if address in _NAT64 or (int(address) >> 32) & 0xFFFFFFFF in _ISATAP_MARKS:
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return None
