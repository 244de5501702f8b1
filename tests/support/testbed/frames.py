"""Hand-made Ethernet frames, for a guest to send past its own network stack."""

import socket
import struct

from caisson_lib.base.guest_network import GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC

SYN, ACK, PUSH = 0x02, 0x10, 0x08
IPV4, IPV6, VLAN = 0x0800, 0x86DD, 0x8100
_MORE_FRAGMENTS = 0x2000


def _checksum(data):
    return (0xFFFF - (int.from_bytes(data + b"\0" * (len(data) % 2)) % 0xFFFF)).to_bytes(2)


def _packed(address):
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def _summed(segment, at, source, destination, protocol):
    pseudo = _packed(source) + _packed(destination) + struct.pack("!HH", protocol, len(segment))
    return segment[:at] + _checksum(pseudo + segment) + segment[at + 2 :]


def ethernet(packet, *, source=GUEST_MAC, destination=GATEWAY_MAC, kind=IPV4, tags=0):
    """Each tag is for VLAN 0, which Linux strips and then treats the frame as untagged."""
    macs = bytes.fromhex((destination + source).replace(":", ""))
    return macs + struct.pack("!HH", VLAN, 0) * tags + kind.to_bytes(2) + packet


def ipv4(destination, protocol, payload, *, source=GUEST_ADDRESS, identity=1, fragment=0):
    header = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(payload), identity, fragment, 64, protocol)
    addresses = _packed(source) + _packed(destination)
    return header + _checksum(header + addresses) + addresses + payload


def fragments(destination, protocol, payload, *, first, identity):
    """Two packets, of which the first holds that many bytes: a multiple of eight."""
    return [
        ipv4(destination, protocol, payload[:first], identity=identity, fragment=_MORE_FRAGMENTS),
        ipv4(destination, protocol, payload[first:], identity=identity, fragment=first // 8),
    ]


def ipv6(source, destination, protocol, payload):
    header = struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64)
    return header + _packed(source) + _packed(destination) + payload


def udp(destination, port, data, *, source=GUEST_ADDRESS):
    segment = struct.pack("!HHHH", 40000, port, 8 + len(data), 0) + data
    return _summed(segment, 6, source, destination, socket.IPPROTO_UDP)


def tcp(destination, ports, flags, *, sequence=0, ack=0, data=b"", source=GUEST_ADDRESS):
    segment = struct.pack("!HHIIBBHHH", *ports, sequence, ack, 5 << 4, flags, 65535, 0, 0) + data
    return _summed(segment, 16, source, destination, socket.IPPROTO_TCP)


def ping(data):
    return b"\x08\0" + _checksum(b"\x08\0\0\0\0\1\0\1" + data) + b"\0\1\0\1" + data
