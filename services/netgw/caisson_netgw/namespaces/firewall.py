"""The nftables rules of a sandbox's namespace.

TCP is redirected with TPROXY rather than NAT. That needs no connection tracking, whose table all
namespaces share and one guest could fill.
"""

import ctypes
import functools
import threading

from caisson_lib.base.guest_network import GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, TAP

STREAM_PORT = 1
DNS_PORT = 53
LOG_GROUP = 1


def _refusal(name: str, verdict: str) -> str:
    return f"""
    counter {name} {{}}
    chain {name} {{
        limit rate 2/second burst 10 packets log prefix "{name}" group {LOG_GROUP} snaplen 64
        counter name {name} {verdict}
    }}"""


RULES = f"""
table netdev caisson {{
    {_refusal("forged_mac", "drop")}
    {_refusal("forged_address", "drop")}
    {_refusal("not_ipv4", "drop")}
    {_refusal("fragment", "drop")}
    chain from_guest {{
        type filter hook ingress device "{TAP}" priority 0; policy drop;
        ether saddr != {GUEST_MAC} goto forged_mac
        arp saddr ether != {GUEST_MAC} goto forged_mac
        arp saddr ip != {GUEST_ADDRESS} goto forged_address
        meta protocol arp accept
        meta protocol != ip goto not_ipv4
        ip saddr != {GUEST_ADDRESS} goto forged_address
        ip frag-off & 0x3fff != 0 goto fragment
        ip saddr {GUEST_ADDRESS} accept
    }}
}}
table inet caisson {{
    {_refusal("not_tcp", "reject")}
    counter no_gateway {{}}
    chain to_gateway {{
        type filter hook prerouting priority mangle; policy accept;
        ip daddr 127.0.0.0/8 accept
        meta l4proto tcp tproxy ip to {GATEWAY_ADDRESS}:{STREAM_PORT} meta mark set 1
    }}
    chain to_namespace {{
        type filter hook input priority filter; policy drop;
        meta mark 1 accept
        iif lo accept
        tcp flags & (syn | ack) == syn counter name no_gateway reject with tcp reset
        meta l4proto tcp accept
        udp dport {DNS_PORT} accept
        goto not_tcp
    }}
    chain onward {{
        type filter hook forward priority filter; policy drop;
    }}
}}
"""

# libnftables keeps global state.
_lock = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise OSError("libnftables is missing; install the nftables package") from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library


def load_rules() -> None:
    run_nft(RULES)


def run_nft(commands: str) -> None:
    """In this thread's namespace, at a fraction of the cost of running nft."""
    nft = _library()
    with _lock:
        context = ctypes.c_void_p(nft.nft_ctx_new(0))
        try:
            nft.nft_ctx_buffer_output(context)
            nft.nft_ctx_buffer_error(context)
            if nft.nft_run_cmd_from_buffer(context, commands.encode()):
                reason = nft.nft_ctx_get_error_buffer(context).decode(errors="replace")
                raise OSError(f"nftables refused the rules: {' '.join(reason.split())[:400]}")
        finally:
            nft.nft_ctx_free(context)
