"""Conversations in HTTP/1.1, with the test playing both the guest and the origin."""

import socket

import pytest

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.gateway import receive, remainder
from tests.support.policies import rule

GET = b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: api.test\r\n"
EMPTY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)


@pytest.fixture(params=["plain", "bound"])
def talk(request, rig, guest):
    """Plain HTTP, or HTTPS to a host that a secret is bound to."""
    tls = request.param == "bound"
    port, accept = rig.scripted(tls=tls)
    box = guest(f"api.test:{port}", secret=f"api.test:{port}" if tls else None)
    with (box.tls if tls else box.connect)("api.test", port) as client:
        yield client, accept, box


def passes(sender, receiver, data):
    sender.sendall(data)
    assert receive(receiver, len(data)) == data


def opens(talk, data):
    client, accept, _ = talk
    client.sendall(data)
    origin = accept()
    assert receive(origin, len(data)) == data
    return client, origin


def test_messages_pass_byte_for_byte(talk):
    client, origin = opens(
        talk,
        b"PATCH /a%2Fb/../c?x=\xc3\xa9 HTTP/1.1\r\nhOsT:API.test\r\nX-Twice: 1\r\nX-Empty:\r\n"
        b"x-twice:\t 2  \r\nContent-Length: 03\r\n\r\nabc",
    )
    passes(
        origin, client, b"HTTP/1.1 299 Fine, thanks\r\nA:1\r\na: 2\r\ncontent-length:2\r\n\r\nok"
    )
    passes(client, origin, b"HEAD / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    passes(origin, client, b"HTTP/1.1 200\r\nContent-Length: 999\r\n\r\n")
    passes(client, origin, GET)
    passes(origin, client, b"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n")
    passes(client, origin, GET)


def test_expect_chunks_and_trailers(talk):
    client, origin = opens(
        talk, POST + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    passes(origin, client, b"HTTP/1.1 100 Continue\r\n\r\n")
    passes(client, origin, b"3\r\nabc\r\n")
    passes(origin, client, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    passes(origin, client, b"9\r\ndata: 1\n\n\r\n")
    passes(origin, client, b"0\r\nX-Sum: 2\r\n\r\n")
    passes(client, origin, b"0\r\nX-Sum: 1\r\n\r\n")
    passes(client, origin, GET)


def test_pipelined_requests_are_checked_one_by_one(talk):
    client, accept, box = talk
    client.sendall(GET + GET.replace(b"api.test", b"rival.test"))
    origin = accept()
    assert receive(origin, b"\r\n\r\n") == GET
    passes(origin, client, EMPTY)
    assert remainder(client).startswith(b"HTTP/1.1 403 ")
    assert remainder(origin) == b""
    box.recorded(rule="host-mismatch")


def test_a_body_can_end_with_its_connection(talk):
    client, origin = opens(talk, GET.replace(b"1.1", b"1.0"))
    origin.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n")
    assert remainder(client) == b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nok"


def test_a_body_that_is_cut_short_is_not_completed(talk):
    client, origin = opens(talk, GET)
    passes(origin, client, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n")
    origin.close()
    assert remainder(client) == b""


def test_an_early_answer_reaches_a_guest_that_is_still_sending(talk):
    client, origin = opens(talk, POST + b"Content-Length: 20000000\r\n\r\n")
    answer = b"HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
    origin.sendall(answer)
    origin.close()
    client.sendall(bytes(20_000_000))
    assert remainder(client) == answer


def test_an_origin_that_drops_its_idle_connection_is_dialled_again(talk):
    client, origin = opens(talk, GET)
    passes(origin, client, EMPTY)
    passes(client, origin, GET)
    origin.close()
    again = talk[1]()
    assert receive(again, b"\r\n\r\n") == GET
    passes(again, client, EMPTY)


def test_an_abandoned_request_frees_its_origin(rig, guest):
    port, accept = rig.scripted(tls=False)
    box = guest(f"api.test:{port}")
    client, origin = opens((box.connect("api.test", port), accept, box), GET)
    client.shutdown(socket.SHUT_WR)
    passes(origin, client, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    client.close()
    assert remainder(origin) == b""


def test_only_a_true_websocket_handshake_opens_a_tunnel(talk):
    client, origin = opens(talk, UPGRADE)
    origin.sendall(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n")
    assert receive(client, 13) == b"HTTP/1.1 502 "


def test_websocket_frames_pass_both_ways(talk):
    client, origin = opens(talk, UPGRADE)
    accepted = b"Upgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"
    passes(origin, client, b"HTTP/1.1 101 Switching\r\n" + accepted + b"\r\n\x81\x02hi")
    passes(client, origin, b"\x81\x82\0\0\0\0ho")
    passes(origin, client, b"\x82\x7e\x01\x00" + b"x" * 256)


def test_an_upgrade_to_h2c_is_left_out(talk):
    client, accept, _ = talk
    upgrade = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n"
    client.sendall(GET[:-2] + upgrade)
    assert receive(accept(), b"\r\n\r\n") == GET


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (POST + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n1\nx\r\n0\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nHost: rival.test\r\n\r\n", 400),
        (POST + b"Connection: content-length\r\nContent-Length: 1\r\n\r\nx", 400),
        (POST + b"Host: rival.test\r\n\r\n", 400),
        (POST + b"X-HTTP-Method-Override: DELETE\r\n\r\n", 403),
        (POST + b"X: " + b"y" * 70_000 + b"\r\n\r\n", 400),
        (b"GET / HTTP/1.0\r\n\r\n", 400),
        (b"GET https://rival.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n", 403),
        (b"GET / HTTP/1.1\r\nHost: api.test:8443\r\n\r\n", 403),
        (b"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n", 403),
    ],
    ids=range(11),
)
def test_ambiguous_requests_are_refused(guest, request_bytes, status):
    box = guest(rule("api.test", methods=["GET", "POST", "CONNECT"]))
    client = box.tls("api.test")
    client.sendall(request_bytes)
    assert remainder(client).startswith(b"HTTP/1.1 %d " % status)
    box.recorded(outcome=audit.AUDIT_OUTCOME_BLOCKED)
