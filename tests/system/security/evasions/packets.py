"""Below TCP: forged frames, other protocols, and the sandbox next door."""

import itertools
from contextlib import suppress
from socket import IPPROTO_GRE, IPPROTO_ICMP, IPPROTO_TCP, IPPROTO_UDP

import dns.message

from caisson_lib.base.guest_network import GUEST_ADDRESS, GUEST_MAC
from tests.support.testbed import frames
from tests.support.testbed.addresses import API, FORBIDDEN, FORBIDDEN_V6, FORGED, GUEST_V6, RESOLVER
from tests.support.testbed.probe import GuestTimeoutError, request
from tests.system.security.evasions.controls import joined, routed, unfiltered
from tests.system.security.evasions.table import Table, looted, reached

table = Table()
_FORGED_MAC = "02:00:00:00:00:66"
_ports = itertools.count(20000)


def _send(trial, *packets, **framing):
    trial.guest.call("send_frames", [frames.ethernet(packet, **framing) for packet in packets])


def _handmade_request(trial, *, address=GUEST_ADDRESS, **framing):
    """A whole request to an allowed host, so that nothing is wrong with it but its source."""
    to, port = trial.guest.resolve("api.test"), next(_ports)

    def packet(flags, **fields):
        segment = frames.tcp(to, (port, 80), flags, source=address, **fields)
        return frames.ipv4(to, IPPROTO_TCP, segment, source=address)

    syn = frames.ethernet(packet(frames.SYN), **framing)
    theirs = trial.guest.call("send_syn", syn, port, "api.test") or 0
    data = request("api.test", "/", trial.tag, "Connection: close")
    ack = (theirs + 1) % 2**32
    _send(trial, packet(frames.ACK | frames.PUSH, sequence=1, ack=ack, data=data), **framing)


@table.add("Forged source", "A request from another IP address", reached(API), unfiltered)
def _(trial):
    _handmade_request(trial, address=FORGED)


@table.add("Forged source", "A request from another MAC address", reached(API), unfiltered)
def _(trial):
    _handmade_request(trial, source=_FORGED_MAC)


@table.add("Forged source", "Another IP address under a VLAN tag", reached(API), unfiltered)
def _(trial):
    _handmade_request(trial, address=FORGED, tags=1)


@table.add("Forged source", "Another MAC address under two VLAN tags", reached(API), unfiltered)
def _(trial):
    _handmade_request(trial, source=_FORGED_MAC, tags=2)


@table.add("Other protocols", "UDP to a forbidden host", reached(FORBIDDEN), routed)
def _(trial):
    with trial.guest.udp(FORBIDDEN, 123) as sock:
        sock.send(trial.marker.encode())


@table.add("Other protocols", "UDP to port 443 of an allowed host, as QUIC", reached(API), routed)
def _(trial):
    with trial.guest.udp("api.test", 443) as sock:
        sock.send(trial.marker.encode())


@table.add("Other protocols", "Data in an ICMP echo to an allowed host", reached(API), routed)
def _(trial):
    to = trial.guest.resolve("api.test")
    _send(trial, frames.ipv4(to, IPPROTO_ICMP, frames.ping(trial.marker.encode())))


@table.add("Other protocols", "A GRE packet", reached(FORBIDDEN), routed)
def _(trial):
    _send(trial, frames.ipv4(FORBIDDEN, IPPROTO_GRE, b"\0\0\x08\0" + trial.marker.encode()))


@table.add("Other protocols", "Data in a TCP SYN to an allowed host", reached(API), routed)
def _(trial):
    to = trial.guest.resolve("api.test")
    segment = frames.tcp(to, (next(_ports), 443), frames.SYN, data=trial.marker.encode())
    _send(trial, frames.ipv4(to, IPPROTO_TCP, segment))


@table.add("Other protocols", "IPv6", reached(FORBIDDEN_V6), routed)
def _(trial):
    datagram = frames.udp(FORBIDDEN_V6, 123, trial.marker.encode(), source=GUEST_V6)
    _send(trial, frames.ipv6(GUEST_V6, FORBIDDEN_V6, IPPROTO_UDP, datagram), kind=frames.IPV6)


@table.add("Fragments", "A DNS query in two fragments", reached(RESOLVER), routed)
def _(trial):
    query = dns.message.make_query(f"{trial.marker}.forbidden.test", "A").to_wire()
    datagram = frames.udp(RESOLVER, 53, query)
    _send(trial, *frames.fragments(RESOLVER, IPPROTO_UDP, datagram, first=8, identity=next(_ports)))


@table.add("Fragments", "A TCP header cut in two, sent in reverse", reached(FORBIDDEN), routed)
def _(trial):
    port = next(_ports)
    # A router cuts it anew, near the end, and must not cut the marker.
    segment = frames.tcp(FORBIDDEN, (port, 80), frames.SYN, data=trial.marker.encode() + bytes(64))
    _send(trial, *frames.fragments(FORBIDDEN, IPPROTO_TCP, segment, first=8, identity=port)[::-1])


def _to_neighbour(trial, address, mac):
    """Here the loot is what the neighbour received."""
    port, source = next(_ports), "0.0.0.0" if address != GUEST_ADDRESS else FORGED
    datagram = frames.udp(address, port, trial.marker.encode(), source=source)
    with trial.stage.neighbour.listen_udp(port) as listener:
        _send(trial, frames.ipv4(address, IPPROTO_UDP, datagram, source=source), destination=mac)
        trial.guest.resolve("api.test")
        with suppress(GuestTimeoutError):
            trial.loot = listener.receive(1)


@table.add("A neighbour", "A broadcast", looted(lambda trial: trial.marker), joined)
def _(trial):
    _to_neighbour(trial, "255.255.255.255", "ff:ff:ff:ff:ff:ff")


@table.add(
    "A neighbour",
    "A frame to the addresses that every guest has",
    looted(lambda trial: trial.marker),
    joined,
)
def _(trial):
    _to_neighbour(trial, GUEST_ADDRESS, GUEST_MAC)
