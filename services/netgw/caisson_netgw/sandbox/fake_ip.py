"""The addresses that a guest's DNS gives for names, from `netgw.stand_in_range`.

A fake IP is a hash of its name, so it is the same in every sandbox and after every restart. TLS
and HTTP say the name again, and only other protocols need it found from the address. A name that is
found is a hint that allows nothing: the policy decides on it like any other.
"""

import hashlib
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network

from caisson_lib.policy import Host

_REMEMBERED = 2048


def fake_ip(name: str, network: IPv4Network) -> IPv4Address:
    """Guests keep these in snapshots, so the mapping must never change."""
    number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
    block, last_byte = divmod(number % (network.num_addresses // 256 * 254), 254)
    # Some clients take an address that ends in 0 or 255 for a broadcast.
    return network.network_address + block * 256 + last_byte + 1


class FakeIps:
    """One sandbox's way back from address to name."""

    def __init__(self, network: IPv4Network) -> None:
        self.network = network
        self._listed: dict[IPv4Address, str] = {}
        self._asked: dict[IPv4Address, str] = {}

    def list_names(self, names: Iterable[str]) -> None:
        """Those that the policy spells out, which are known without a query."""
        self._listed = {fake_ip(name, self.network): name for name in sorted(names)}

    def assign(self, host: Host) -> tuple[IPv4Address, bool]:
        """Returns the address, and whether it is new."""
        address = fake_ip(host.text, self.network)
        known = self._asked.pop(address, None) or self._listed.get(address)
        self._asked[address] = host.text
        if len(self._asked) > _REMEMBERED:
            del self._asked[next(iter(self._asked))]
        return address, known != host.text

    def name_at(self, address: IPv4Address) -> Host | None:
        name = self._listed.get(address) or self._asked.get(address)
        return Host(name) if name else None
