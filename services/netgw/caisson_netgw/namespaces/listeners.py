"""The sockets that netgw holds inside a namespace. They are a sandbox's identity."""

import os
import socket
import struct
from contextlib import ExitStack
from typing import NamedTuple

from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from caisson_netgw.namespaces.firewall import DNS_PORT, LOG_GROUP, STREAM_PORT

IP_PKTINFO = 8
# Spelled out, since pyroute2 is large and every proxy imports this.
_NETLINK_NETFILTER, _NLM_F_REQUEST, _NLM_F_ACK = 12, 1, 4

# From linux/netfilter/nfnetlink_log.h: one NFULNL_MSG_CONFIG that binds the group, and asks for
# the first bytes of each packet, one packet to a message.
_LOG_CONFIG = (
    struct.pack(">BBH", socket.AF_UNSPEC, 0, LOG_GROUP)
    + struct.pack("HHB3x", 5, 1, 1)
    + struct.pack("HH", 10, 2)
    + struct.pack(">IB3x", 64, 2)
    + struct.pack("HH", 8, 5)
    + struct.pack(">I", 1)
)
_SUBSCRIBE = (
    struct.pack("IHHII", 16 + len(_LOG_CONFIG), 0x0401, _NLM_F_REQUEST | _NLM_F_ACK, 0, 0)
    + _LOG_CONFIG
)


def ask_kernel(netlink: socket.socket, request: bytes) -> None:
    netlink.send(request)
    (error,) = struct.unpack_from("i", netlink.recv(4096), 16)
    if error:
        raise OSError(-error, f"netlink: {os.strerror(-error)}")


class Listeners(NamedTuple):
    # Every TCP connection. An accepted socket's own address is the one that the guest dialled.
    streams: socket.socket
    # DNS queries to any address.
    queries: socket.socket
    # A sample of the packets that nftables refused.
    refusals: socket.socket

    @classmethod
    def open(cls) -> "Listeners":
        """Opens them in this thread's namespace."""
        with ExitStack() as stack:
            streams = stack.enter_context(socket.socket())
            streams.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            streams.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            # A host may default to BBR, whose pacing only costs time on a link within one host.
            streams.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            streams.bind((GATEWAY_ADDRESS, STREAM_PORT))
            streams.listen(256)
            queries = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            queries.setsockopt(socket.SOL_IP, IP_PKTINFO, 1)
            queries.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            queries.bind(("0.0.0.0", DNS_PORT))
            refusals = stack.enter_context(
                socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
            )
            ask_kernel(refusals, _SUBSCRIBE)
            for listener in (streams, queries, refusals):
                listener.setblocking(False)
            stack.pop_all()
        return cls(streams, queries, refusals)

    def close(self) -> None:
        for listener in self:
            listener.close()
