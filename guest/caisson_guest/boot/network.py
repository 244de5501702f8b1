"""The guest's end of its link, set up with the ioctls of netdevice(7)."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from typing import NamedTuple

_DEVICE = "eth0"
_SIOCADDRT = 0x890B
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_IFF_UP = 0x1
_IFF_MULTICAST = 0x1000
_RTF_UP = 0x1
_RTF_GATEWAY = 0x2
_INTERFACE_REQUEST = struct.Struct("16s24s")
# struct rtentry: destination, gateway, mask and flags, amid fields that stay zero.
_ROUTE = struct.Struct("8x16s16s16sH62x")


class LinkConfig(NamedTuple):
    interface: IPv4Interface
    gateway: IPv4Address
    port: int


def parse_link(command_line: str) -> LinkConfig:
    values = dict(word.split("=", 1) for word in command_line.split() if "=" in word)
    return LinkConfig(
        IPv4Interface(values["caisson.address"]),
        IPv4Address(values["caisson.gateway"]),
        int(values["caisson.port"]),
    )


def configure(link: LinkConfig) -> None:
    # The link carries no IPv6, and its solicitations would only wake an idle VM.
    with suppress(FileNotFoundError):
        Path(f"/proc/sys/net/ipv6/conf/{_DEVICE}/disable_ipv6").write_text("1")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for device, request, value in (
            ("lo", _SIOCSIFFLAGS, struct.pack("H", _IFF_UP)),
            (_DEVICE, _SIOCSIFADDR, _socket_address(link.interface.ip)),
            (_DEVICE, _SIOCSIFNETMASK, _socket_address(link.interface.netmask)),
            (_DEVICE, _SIOCSIFFLAGS, struct.pack("H", _IFF_UP | _IFF_MULTICAST)),
        ):
            fcntl.ioctl(control, request, _INTERFACE_REQUEST.pack(device.encode(), value))
        anywhere = _socket_address(IPv4Address(0))
        gateway = _socket_address(link.gateway)
        route = _ROUTE.pack(anywhere, gateway, anywhere, _RTF_UP | _RTF_GATEWAY)
        fcntl.ioctl(control, _SIOCADDRT, route)
    _name_resolver(link.gateway)


def _name_resolver(gateway: IPv4Address) -> None:
    path = Path("/etc/resolv.conf")
    wanted = f"nameserver {gateway}\n".encode()
    # A used disk may be full, and must boot all the same.
    with suppress(OSError):
        if not (path.is_file() and path.read_bytes() == wanted):
            os.makedirs(path.parent, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(wanted)


def _socket_address(address: IPv4Address) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, address.packed)
