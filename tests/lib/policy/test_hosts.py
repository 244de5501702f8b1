import socket
from contextlib import suppress
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_lib.policy import PolicyError, parse_authority, parse_host, vet_address

hostlike = st.text() | st.text("abXx019.-_:[]%é。１ßK", max_size=20)  # noqa: RUF001


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("API.Example.COM.", "api.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("faß.de", "xn--fa-hia.de"),
        ("\uff45xample\u3002com", "example.com"),
        ("my_bucket.example.com", "my_bucket.example.com"),
        ("1.example", "1.example"),
        ("192.0.2.1.", "192.0.2.1"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:c000:201", "192.0.2.1"),
    ],
)
def test_a_host_has_one_spelling(text, expected):
    assert parse_host(text).text == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..b", "a.b..", ".a", "a b", "a.b\n", "a.b\0.c", "a/b", "a@b", "*.a", "%61.b"),
        *("2130706433", "0x7f.1", "127.1", "0177.0.0.1", "1.2.3.4.5", "a.0x", "\uff11.1"),
        *("[a.b]", "[1.2.3.4]", "fe80::1%eth0", "a" * 64, "a." * 127 + "b", "é" * 5000),
    ],
)
def test_other_text_is_refused(text):
    with pytest.raises(PolicyError):
        parse_host(text)


@settings(max_examples=500)
@given(hostlike)
def test_any_text_is_refused_or_parses_to_a_fixed_point(text):
    with suppress(PolicyError):
        parse_authority(text, 443)
    try:
        host = parse_host(text)
    except PolicyError as error:
        assert error.message.isprintable()
    else:
        assert host.text.isascii() and host.text == host.text.lower()
        assert parse_host(host.text) == host
        assert parse_authority(f"{host}:8443", 443) == (host, 8443)


@given(
    st.lists(
        st.sampled_from(["0", "1", "127", "010", "0x7f", "0X1", "65536"]), min_size=1, max_size=4
    )
)
def test_nothing_that_libc_reads_as_an_address_passes_for_a_name(parts):
    text = ".".join(parts)
    with suppress(OSError, PolicyError):
        packed = socket.inet_aton(text)
        assert parse_host(text).address == ip_address(packed)


@pytest.mark.parametrize(
    "text", ["a.b:", "a.b:0", "a.b:65536", "a.b:+1", "a.b:1:2", "::1", "u@a.b"]
)
def test_a_bad_authority_is_refused(text):
    with pytest.raises(PolicyError):
        parse_authority(text, 443)


def embeddings(address):
    high, low = divmod(int(address), 1 << 16)
    forms = ["::ffff:{}", "64:ff9b::{}", "2002:{}::1", "2600::5efe:{}", "2600::200:5efe:{}"]
    return [ip_address(form.format(f"{high:x}:{low:x}")) for form in forms]


@pytest.mark.parametrize(
    "text",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.31.0.1", "192.168.0.1", "169.254.169.254"),
        *("100.100.100.200", "224.0.0.1", "255.255.255.255", "198.18.0.1", "192.0.0.192"),
        *("168.63.129.16", "::", "::1", "fe80::1%1", "fd00:ec2::254", "ff02::1", "::10.0.0.1"),
        *("2001::1", "64:ff9b:1::1", "::ffff:0:10.0.0.1"),
    ],
)
def test_special_addresses_are_refused_unless_the_operator_lists_them(text):
    address = ip_address(text)
    assert "allow_private" in vet_address(address, [ip_network("203.0.113.0/24")])
    assert vet_address(address, [ip_network(text.partition("%")[0])]) is None


def test_the_hosts_own_public_address_is_refused():
    own = ip_address("93.184.216.34")
    for form in (own, *embeddings(own)):
        assert vet_address(form) is None
        assert "own" in vet_address(form, own={own})


@given(st.ip_addresses(v=4))
def test_an_embedded_address_is_judged_as_itself(address):
    allowed = vet_address(address) is None
    assert not allowed or (address.is_global and not address.is_multicast)
    assert all((vet_address(form) is None) == allowed for form in embeddings(address))
