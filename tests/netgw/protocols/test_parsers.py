"""Each parser gets sound input, mutated input and noise, whole and a byte at a time."""

import ssl
from contextlib import suppress
from ipaddress import IPv4Address

import dns.message
import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_netgw.namespaces.refused_packets import describe, refused_packets
from caisson_netgw.protocols import http2_heads, syntax
from caisson_netgw.protocols.dns import DnsQuery
from caisson_netgw.protocols.sniff import BadClientHello, SniffResult, WireProtocol, sniff
from caisson_netgw.protocols.syntax import BadMessage

REQUESTS = [
    b"GET /a?b HTTP/1.1\r\nHost: a.test\r\nAccept:  */* \r\n\r\n",
    b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3\r\n\r\nabc",
    b"PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;x=y\r\nab\r\n01\r\nc\r\n0\r\nSum: 1\r\n\r\n",
]
RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"HTTP/1.0 200\nFolded: a\n b\n\nuntil the end",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
]
_SPLINTERS = st.binary(max_size=2) | st.sampled_from(
    [b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b",", b"0", b"+", b"\0", b"\x0b", b"\xff"]
)


@st.composite
def mutated(draw, seeds):
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(_SPLINTERS) + data[at + draw(st.integers(0, 2)) :]
    return data


def read(data, step, parse=syntax.parse_request):
    """The head, body, trailers and unused input; or None if the message is refused."""
    try:
        seen = end = 0
        while not end:
            if seen >= len(data):
                return None
            end, seen = syntax.head_end(data[: seen + step], seen), seen + step
        head = parse(data[:end])
        framing, body, rest = syntax.framing_of(head), b"", data[end:]
        while not framing.done:
            piece, unused = framing.feed(rest[:step])
            body, rest = body + piece, unused + rest[step:]
    except BadMessage:
        return None
    return head, body, framing.trailers, rest


def same(whole, slow):
    return whole == slow or (whole[0].fields, whole[1:]) == (slow[0].fields, slow[1:])


@settings(max_examples=600)
@given(mutated(REQUESTS))
def test_a_request_that_is_accepted_means_the_same_to_another_parser(data):
    whole = read(data, 1 << 20)
    assert same(whole, read(data, 1))
    if not whole:
        return
    request, body, _, rest = whole
    unchanged = data.removeprefix(b"\r\n").startswith(syntax.format_request(request))
    assert unchanged or request.fields[-1][2] == b"Transfer-Encoding: chunked\r\n"
    peer = h11.Connection(h11.SERVER)
    peer.receive_data(data.removeprefix(b"\r\n"))
    # What it refuses, such as a missing Host, it cannot misread.
    with suppress(h11.RemoteProtocolError):
        head, *events = iter(lambda: peer.their_state is not h11.DONE and _next(peer), False)
        assert (head.method, head.target) == (request.method, request.target)
        assert b"".join(each.data for each in events[:-1]) == body
        assert peer.trailing_data[0] == rest


def _next(peer):
    if peer.their_state is h11.MUST_CLOSE:
        return False
    event = peer.next_event()
    assert event is not h11.NEED_DATA
    return event


@settings(max_examples=300)
@given(mutated(RESPONSES))
def test_a_response_reads_the_same_a_byte_at_a_time(data):
    def parse(head):
        return syntax.parse_response(head, b"GET")

    whole = read(data, 1 << 20, parse)
    assert same(whole, read(data, 1, parse))
    assert whole or data not in RESPONSES


@pytest.mark.parametrize(
    "tail",
    [
        b"Content-Length: 1\r\nContent-Length: 1\r\n\r\nx",
        b"Content-Length: +1\r\n\r\nx",
        b"Content-Length : 1\r\n\r\nx",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding:\x0bchunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
        b"A: b\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"A: b\rTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n0x1\r\nx\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1;\nx\r\nx\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n10000000000000001\r\nx\r\n0\r\n\r\n",
        b"A: b\r\n" * 1001 + b"\r\n",
    ],
    ids=range(14),
)
def test_ambiguous_requests_are_refused(tail):
    start = b"POST / HTTP/1.1\r\nHost: a.test\r\n"
    assert read(start + b"\r\n", 1) and not read(start + tail, 1 << 20)


@given(st.lists(st.tuples(mutated([b"x", b":path", b"host"]), mutated([b"/a", b"5"])), max_size=3))
def test_an_http2_request_that_is_accepted_is_one_http1_request(extra):
    headers = [(b":method", b"GET"), (b":scheme", b"https"), (b":authority", b"a.test"), *extra]
    if not any(name == b":path" for name, _ in extra):
        headers.insert(0, (b":path", b"/"))
    with suppress(BadMessage):
        request = http2_heads.to_request(headers, b"https", ended=True)
        parsed, _, _, rest = read(syntax.format_request(request), 1 << 20)
        assert (parsed.target, parsed.fields, rest) == (request.target, request.fields, b"")


def client_hello(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def vector(width, data):
    return len(data).to_bytes(width) + data


def records(message, size):
    pieces = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(b"\x16\3\1" + vector(2, piece) for piece in pieces)


def hello_naming(*extensions):
    named = (vector(2, b"".join(b"\0" + vector(2, n) for n in names)) for names in extensions)
    listed = b"".join(b"\0\0" + vector(2, each) for each in named)
    return records(b"\1" + vector(3, bytes(35) + b"\0\2\x13\1\1\0" + vector(2, listed)), 999)


@pytest.mark.parametrize("name", ["api.test", None])
@pytest.mark.parametrize("size", [16, 200, 9999])
def test_the_server_name_is_found_across_records(name, size):
    data = records(client_hello(name)[5:], size)
    assert all(sniff(data[:end]) is None for end in range(1, len(data)))
    assert sniff(data) == SniffResult(WireProtocol.TLS, name)


def test_two_server_names_are_refused():
    assert sniff(hello_naming([b"a.test"])).server_name == "a.test"
    for hello in (hello_naming([b"a.test", b"b.test"]), hello_naming([b"a.test"], [b"b.test"])):
        with pytest.raises(BadClientHello):
            sniff(hello)


@given(mutated([hello_naming([b"a.test"]), *REQUESTS, b"PRI * HTTP/2.0\r\n", b"SSH-2.0-x\r\n"]))
def test_a_protocol_is_told_the_same_a_byte_at_a_time(data):
    def verdict(prefixes):
        try:
            return next(filter(None, map(sniff, prefixes)), None)
        except BadClientHello:
            return "refused"

    assert verdict([data]) == verdict(data[:end] for end in range(1, len(data) + 1))


@settings(max_examples=300)
@given(mutated([dns.message.make_query("Api.test", "A", use_edns=0, id=1).to_wire()]))
def test_any_query_gets_a_sound_reply_or_none(packet):
    if query := DnsQuery.parse(packet):
        assert query.host is None or query.host.text == query.text.lower()
        for reply in (query.answer(IPv4Address("11.0.0.1")), query.refuse(for_now=False)):
            assert dns.message.from_wire(reply).id == int.from_bytes(packet[:2])


@given(st.binary(max_size=64))
def test_any_refused_packet_can_be_described(noise):
    assert describe("not_tcp", b"\x45" + noise).rule == "not-tcp"
    assert len(list(refused_packets(b"\x54\0\0\0\0\4" + bytes(14) + noise))) == 1
