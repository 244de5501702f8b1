import socket
import struct

from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.system.connections import Ends, ends_of, masqueraded

addresses = st.ip_addresses(v=4).map(str)


def socket_id(family, port, own, peer):
    packed = (socket.inet_pton(family, address) for address in (own, peer))
    return struct.pack("!HH16s16s12x", port, 443, *packed)


@given(st.integers(0, 65535), addresses, addresses)
def test_an_ipv4_connection_reads_the_same_from_either_family(port, own, peer):
    plain = socket_id(socket.AF_INET, port, own, peer)
    mapped = socket_id(socket.AF_INET6, port, f"::ffff:{own}", f"::ffff:{peer}")
    assert ends_of(socket.AF_INET, plain) == Ends(port, own, peer)
    assert ends_of(socket.AF_INET6, mapped) == Ends(port, own, peer)


def tracked(own, port, peer, seen_as, protocol="tcp      6"):
    return (
        f"ipv4     2 {protocol} 431999 ESTABLISHED src={own} dst={peer} sport={port} dport=443 "
        f"src={peer} dst={seen_as} sport=443 dport=61000 [ASSURED] mark=0 zone=0 use=2\n"
    )


@given(st.integers(0, 65535), st.lists(addresses, min_size=3, max_size=3, unique=True))
def test_only_what_left_under_the_guests_address_is_masqueraded(port, three):
    container, guest, peer = three
    others = [
        tracked(container, port, peer, container),
        tracked(guest, port, peer, guest),
        tracked(container, port, peer, guest, "udp      17"),
    ]
    assert not masqueraded(others, guest)
    outbound = tracked(container, port, peer, guest)
    assert masqueraded([*others, outbound], guest) == {Ends(port, container, peer)}


@given(st.lists(st.text()))
def test_other_text_is_no_connection(lines):
    assert not masqueraded(lines, "169.254.100.2")


def test_ipv6_never_crosses_the_link():
    assert ends_of(socket.AF_INET6, socket_id(socket.AF_INET6, 80, "::1", "::1")) is None
