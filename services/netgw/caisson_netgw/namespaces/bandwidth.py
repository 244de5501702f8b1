"""Limits what crosses a sandbox's tap in each direction, whichever VMM has it.

Packets over the limit are dropped, and TCP slows down. So nothing is queued for a guest, and the
kernel needs no more than it does for the firewall.
"""

from contextlib import suppress

from caisson_lib.base.guest_network import AGENT_PORT, TAP
from caisson_netgw.namespaces.firewall import run_nft

TABLE = "inet caisson_bandwidth"
# Each bucket holds a second's worth and this, which is more than the largest packet.
BURST_BYTES = 128 << 10


def _chain(name: str, hook: str, device: str, agent_port: str, limit: int) -> str:
    # The agent's connection has a part to itself, so that the vmm is heard under any load.
    reserved, burst = limit // 16, f"bytes/second burst {BURST_BYTES} bytes"
    return f"""
    chain {name} {{
        type filter hook {hook} priority raw; policy accept;
        {device} != "{TAP}" accept
        tcp {agent_port} {AGENT_PORT} limit rate {reserved} {burst} accept
        limit rate over {limit - reserved} {burst} drop
    }}"""


def limit_bandwidth(mib_per_second: int) -> None:
    """Of this thread's namespace, in place of any limit that it has. Zero is none."""
    # Replacing rules takes the kernel milliseconds, so an empty chain's name says what they are.
    label = f"mib_per_second_{mib_per_second}"
    with suppress(OSError):
        run_nft(f"list chain {TABLE} {label}")
        return
    chains = f"chain {label} {{}}"
    if limit := mib_per_second << 20:
        chains += _chain("from_guest", "prerouting", "iifname", "sport", limit)
        chains += _chain("to_guest", "postrouting", "oifname", "dport", limit)
    run_nft(f"add table {TABLE}\ndelete table {TABLE}\ntable {TABLE} {{\n{chains}\n}}")
