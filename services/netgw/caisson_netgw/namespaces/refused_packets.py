"""Turns the kernel's log of refused packets into audit records."""

import socket
import struct
from collections.abc import Iterator

from caisson_proto.api.v1 import audit_pb2

_PACKET_MESSAGE = 0x0400
_PAYLOAD, _PREFIX = 9, 10
_REASONS = {
    "forged_mac": "The frame's source MAC address is not the sandbox's.",
    "forged_address": "The packet's source address is not the sandbox's.",
    "not_ipv4": "Only IPv4 is carried.",
    "fragment": "IP fragments are not carried.",
    "not_tcp": "Only TCP and DNS are carried.",
}
_PROTOCOLS = {socket.IPPROTO_ICMP: "icmp", socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}


def refused_packets(datagram: bytes) -> Iterator[audit_pb2.AuditRecord]:
    at = 0
    while at + 20 <= len(datagram):
        size, kind = struct.unpack_from("IH", datagram, at)
        if kind == _PACKET_MESSAGE:
            attributes = dict(_attributes(datagram[at + 20 : at + size]))
            name = attributes.get(_PREFIX, b"").rstrip(b"\0").decode(errors="replace")
            yield describe(name, attributes.get(_PAYLOAD, b""))
        at += max(16, (size + 3) & ~3)


def _attributes(block: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(block):
        size, kind = struct.unpack_from("HH", block, at)
        yield kind, block[at + 4 : at + size]
        at += max(4, (size + 3) & ~3)


def describe(name: str, packet: bytes) -> audit_pb2.AuditRecord:
    record = audit_pb2.AuditRecord(
        kind=audit_pb2.AUDIT_KIND_DROPPED,
        outcome=audit_pb2.AUDIT_OUTCOME_BLOCKED,
        rule=name.replace("_", "-"),
        reason=_REASONS.get(name, ""),
    )
    if name != "not_ipv4" and len(packet) >= 20 and packet[0] >> 4 == 4:
        record.host = socket.inet_ntoa(packet[16:20])
        record.protocol = _PROTOCOLS.get(packet[9], "")
        if record.protocol in ("tcp", "udp") and name != "fragment":
            start = (packet[0] & 0x0F) * 4
            record.port = int.from_bytes(packet[start + 2 : start + 4])
    return record
