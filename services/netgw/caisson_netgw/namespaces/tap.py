"""The tap, addresses and routes of a new namespace. They never vary, so they are encoded once."""

import fcntl
import functools
import socket
import struct
from pathlib import Path
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from caisson_lib.base import guest_network
from caisson_netgw.namespaces.listeners import ask_kernel

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_LOOPBACK = 1
_MAIN_TABLE = 254


def configure_link() -> None:
    """Sets up this thread's namespace."""
    sysctl = Path("/proc/sys/net")
    if (sysctl / "ipv6").exists():
        (sysctl / "ipv6/conf/all/disable_ipv6").write_bytes(b"1")
    # A new namespace inherits this from the host.
    (sysctl / "ipv4/ip_forward").write_bytes(b"0")
    # What a guest can make the kernel hold for it.
    (sysctl / "ipv4/tcp_max_tw_buckets").write_bytes(b"4096")
    (sysctl / "ipv4/tcp_rmem").write_bytes(b"4096 131072 2097152")
    (sysctl / "ipv4/tcp_wmem").write_bytes(b"4096 65536 2097152")
    _set_on_tap(_TUNSETPERSIST, 1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        for request in _requests(socket.if_nametoindex(guest_network.TAP)):
            ask_kernel(netlink, request)


def give_tap(uid: int) -> None:
    _set_on_tap(_TUNSETOWNER, uid)


def _set_on_tap(request: int, value: int) -> None:
    """Makes the tap if there is none."""
    with open("/dev/net/tun", "r+b", 0) as tun:
        flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", guest_network.TAP.encode(), flags))
        fcntl.ioctl(tun, request, value)


def _encode(message: Any, kind: int, attributes: dict[str, object], **fields: int) -> bytes:
    message.update(fields, attrs=list(attributes.items()))
    message["header"].update(type=kind, flags=NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE)
    message.encode()
    return bytes(message.data)


@functools.cache
def _requests(tap: int) -> list[bytes]:
    up = {"flags": IFF_UP, "change": IFF_UP}
    return [
        _encode(ifinfmsg(), rtnl.RTM_SETLINK, {}, index=_LOOPBACK, **up),
        _encode(
            ifinfmsg(),
            rtnl.RTM_SETLINK,
            {"IFLA_ADDRESS": guest_network.GATEWAY_MAC},
            index=tap,
            **up,
        ),
        _encode(
            ifaddrmsg(),
            rtnl.RTM_NEWADDR,
            {
                "IFA_LOCAL": guest_network.GATEWAY_ADDRESS,
                "IFA_ADDRESS": guest_network.GATEWAY_ADDRESS,
            },
            family=socket.AF_INET,
            prefixlen=guest_network.PREFIX_LENGTH,
            index=tap,
        ),
        _encode(
            ndmsg(),
            rtnl.RTM_NEWNEIGH,
            {"NDA_DST": guest_network.GUEST_ADDRESS, "NDA_LLADDR": guest_network.GUEST_MAC},
            family=socket.AF_INET,
            ifindex=tap,
            state=NUD_PERMANENT,
        ),
        # Every address but the guest's is local, so every packet ends in this namespace.
        _encode(
            rtmsg(),
            rtnl.RTM_NEWROUTE,
            {"RTA_OIF": _LOOPBACK, "RTA_PREFSRC": guest_network.GATEWAY_ADDRESS},
            family=socket.AF_INET,
            table=_MAIN_TABLE,
            proto=rtnl.rt_proto["static"],
            scope=rtnl.rt_scope["host"],
            type=rtnl.rt_type["local"],
        ),
    ]
