"""Ends the TCP connections that a restored guest still has to the outside.

Their other ends were in the network that it was saved in. A program that only reads would never
learn that they are gone. This speaks sock_diag(7), as `ss --kill` does.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_NLMSG_ERROR, _NLMSG_DONE, _SOCK_DIAG_BY_FAMILY, _SOCK_DESTROY = 2, 3, 20, 21
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
# ESTABLISHED, FIN_WAIT1 and FIN_WAIT2: the states in which more may yet arrive.
_STATES = 1 << 1 | 1 << 4 | 1 << 5
_HEADER = struct.Struct("IHH8x")
# struct inet_diag_req_v2, which ends in a struct inet_diag_sockid.
_QUERY = struct.Struct("BB2xI48s")
_SOCKET_ID = slice(4, 52)
_ENDS = struct.Struct("!H2x16s16s")
_MAPPED = bytes(10) + b"\xff\xff"
_REPLY_BYTES = 32 * 1024


class Ends(NamedTuple):
    port: int
    address: str
    peer: str


def ends_of(family: int, socket_id: bytes) -> Ends | None:
    """None for IPv6, which the link does not carry. Its sockets can hold IPv4 addresses."""
    port, own, peer = _ENDS.unpack_from(socket_id)
    if family == socket.AF_INET6:
        if not own.startswith(_MAPPED):
            return None
        own, peer = own[len(_MAPPED) :], peer[len(_MAPPED) :]
    return Ends(port, socket.inet_ntoa(own[:4]), socket.inet_ntoa(peer[:4]))


def abort_outbound(address: str, agent_port: int) -> None:
    """`address` is the guest's own on its link."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        for family in (socket.AF_INET, socket.AF_INET6):
            for found in list(_ask(kernel, _SOCK_DIAG_BY_FAMILY, _DUMP, family, b"")):
                ends = ends_of(family, found[_SOCKET_ID])
                if ends and ends.port != agent_port and _crosses_link(ends, address):
                    # It may have closed by itself.
                    with suppress(OSError):
                        list(_ask(kernel, _SOCK_DESTROY, _ACK, family, found[_SOCKET_ID]))


def _crosses_link(ends: Ends, address: str) -> bool:
    if ends.address != address or ends.peer == address:
        return False
    # The peer may be a container in the guest. This sends nothing, and finds the route.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((ends.peer, 1))
        return bool(probe.getsockname()[0] == address)
    return True


def _ask(
    kernel: socket.socket, kind: int, flags: int, family: int, socket_id: bytes
) -> Iterator[bytes]:
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _STATES, socket_id)
    kernel.send(_HEADER.pack(_HEADER.size + len(query), kind, _REQUEST | flags) + query)
    while True:
        # The kernel answers within the call, so there is never anything to wait for.
        replies, at = kernel.recv(_REPLY_BYTES, socket.MSG_DONTWAIT), 0
        while at < len(replies):
            length, reply_kind, _ = _HEADER.unpack_from(replies, at)
            body = replies[at + _HEADER.size : at + length]
            if reply_kind in (_NLMSG_ERROR, _NLMSG_DONE):
                if number := -struct.unpack_from("i", body)[0]:
                    raise OSError(number, os.strerror(number))
                return
            yield body
            at += (length + 3) & ~3
