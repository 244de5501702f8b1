"""Ends the TCP connections that a restored guest still has to the outside.

Their other ends were in the network that it was saved in. A program that only reads would never
learn that they are gone. This speaks sock_diag(7), as `ss --kill` does.
"""

import os
import re
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from caisson_guest.system import linux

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
# Where Docker, and Podman and CNI, keep their containers' network namespaces.
_NAMESPACE_FOLDERS = ("/run/docker/netns", "/run/netns")
# A line of conntrack's table has a connection's ends as they were sent, then as replies have them.
_TRACKED = re.compile(r"ipv4 +2 tcp .*? src=(\S+) dst=(\S+) sport=(\d+) .*? dst=(\S+)")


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
    _abort(lambda ends: ends.port != agent_port and _crosses_link(ends, address))
    if not (namespaces := list(_container_namespaces())):
        return
    with open("/proc/net/nf_conntrack") as table:
        outbound = masqueraded(table, address)
    for namespace in namespaces if outbound else ():
        with suppress(OSError), linux.thread_network(namespace):
            _abort(outbound.__contains__)


def masqueraded(conntrack: Iterable[str], address: str) -> set[Ends]:
    """The connections that were given this address on their way out, as their owners see them."""
    return {
        Ends(int(found[3]), found[1], found[2])
        for found in map(_TRACKED.match, conntrack)
        if found and found[4] == address != found[1]
    }


def _container_namespaces() -> Iterator[str]:
    for folder in _NAMESPACE_FOLDERS:
        with suppress(OSError):
            yield from (f"{folder}/{name}" for name in os.listdir(folder))


def _abort(wanted: Callable[[Ends], bool]) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        for family in (socket.AF_INET, socket.AF_INET6):
            for found in list(_ask(kernel, _SOCK_DIAG_BY_FAMILY, _DUMP, family, b"")):
                ends = ends_of(family, found[_SOCKET_ID])
                if ends and wanted(ends):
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
