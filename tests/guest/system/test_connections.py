import socket
import struct

from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.system.connections import Ends, ends_of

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


def test_ipv6_never_crosses_the_link():
    assert ends_of(socket.AF_INET6, socket_id(socket.AF_INET6, 80, "::1", "::1")) is None
