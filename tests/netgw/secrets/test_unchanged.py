"""A bound host's response that holds no value arrives byte for byte, and one that does is safe."""

import base64
import gzip
import hashlib
import http.client
import queue
import random
import re
import threading
import zlib
from contextlib import suppress
from unittest.mock import patch

import brotli
import pytest
import zstandard

from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_FAILED
from tests.support.gateway import receive, remainder
from tests.support.testbed.codings import FLUSHING, flushed
from tests.support.testbed.ledger import eventually
from tests.support.testbed.messages import Response

ENCODERS = {
    "identity": bytes,
    "aws-chunked": bytes,
    "gzip": lambda data: gzip.compress(data, 1),
    "deflate": lambda data: zlib.compress(data, 1),
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstandard.compress,
    "gzip, zstd": lambda data: zstandard.compress(gzip.compress(data, 1)),
}
STORED = 'ETag: "v1"\r\nAccept-Ranges: bytes\r\n'
# It compresses to more than the gateway reads ahead.
LARGE = 10_000_000


def text(size):
    return random.Random(size).randbytes(size // 2).hex().encode()


def chunks(pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


def message(fields, body, status="200 OK"):
    digest = base64.b64encode(hashlib.md5(body).digest()).decode()
    fields = f"content-length: {len(body)}\r\n{fields}Content-MD5: {digest}\r\n"
    return f"HTTP/1.1 {status}\r\n{fields}\r\n".encode() + body


class Bound:
    """A guest, and a host that its secret is bound to."""

    def __init__(self, rig, guest):
        self._port, self._accept = rig.scripted()
        self.box = guest(f"api.test:{self._port}", secret=f"api.test:{self._port}")
        self.value, self.placeholder = self.box.value.encode(), self.box.placeholder.encode()
        self.requests = []

    def send(self, fields="", method="GET"):
        client = self.box.tls("api.test", self._port)
        client.sendall(
            f"{method} /a HTTP/1.1\r\nHost: api.test:{self._port}\r\n{fields}\r\n".encode()
        )
        return client

    def accept(self):
        origin = self._accept()
        self.requests.append(receive(origin, b"\r\n\r\n").decode())
        return origin

    def answer(self, reply):
        """With bytes, or with a function of each request that comes on the connection."""

        def serve():
            with suppress(OSError, AssertionError, queue.Empty), self.accept() as origin:
                while callable(reply):
                    origin.sendall(reply(self.requests[-1]))
                    self.requests.append(receive(origin, b"\r\n\r\n").decode())
                origin.sendall(reply)
                origin.unwrap()

        threading.Thread(target=serve, daemon=True).start()

    def get(self, reply, fields=""):
        self.answer(reply)
        with self.send(fields) as client:
            return parsed(client)


def parsed(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    response.body = response.read()
    return response


@pytest.fixture
def bound(rig, guest):
    return Bound(rig, guest)


def arrives_whole(bound, reply, method="GET"):
    bound.answer(reply)
    with bound.send("Connection: close\r\n", method) as client:
        return remainder(client) == reply


@pytest.mark.parametrize("coding", ENCODERS)
def test_head_and_body_arrive_byte_for_byte(bound, coding):
    fields = f"Content-Type: text/plain\r\nContent-Encoding: {coding}\r\n"
    for size, more in ((0, ""), (100, ""), (800_000, ""), (LARGE, STORED)):
        body = ENCODERS[coding](text(size)) if size else b""
        assert arrives_whole(bound, message(fields + more, body)), size


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_so_does_a_body_of_unknown_length_with_its_trailers(bound, coding):
    head = f"HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\n".encode()
    for size in (100, LARGE):
        body = ENCODERS[coding](text(size))
        until_close = bound.get(head + b"\r\n" + body)
        assert (until_close.headers["Content-Encoding"], until_close.body == body) == (coding, True)
        end = b"0\r\nContent-Digest: sha-256=:AA==:\r\n\r\n"
        bound.answer(head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks([body]) + end)
        with bound.send("Connection: close\r\n") as client:
            assert remainder(client).endswith(body[-1:] + b"\r\n" + end)


def test_a_stored_object_may_be_labelled_as_gzip_and_be_none(bound):
    fields = f"Content-Encoding: gzip\r\n{STORED}"
    for body in (b"plain", text(800_000), gzip.compress(b"padded") + bytes(512)):
        assert arrives_whole(bound, message(fields, body))
    assert bound.get(message(fields, b"plain " + bound.value)).body == b"plain " + bound.placeholder
    assert bound.get(message("Content-Encoding: gzip\r\n", b"plain")).status == 502


def test_only_a_stored_object_shows_its_compressed_size_unsearched(bound):
    head = "HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 404013\r\n{}\r\n"
    assert arrives_whole(bound, head.format(STORED).encode(), "HEAD")
    for fields in ("", 'ETag: W/"v1"\r\nAccept-Ranges: bytes\r\n', 'ETag: "v1"\r\n'):
        bound.answer(head.format(fields).encode())
        with bound.send(method="HEAD") as client:
            assert b"404013" not in receive(client, b"\r\n\r\n")
    body = ENCODERS["gzip"](text(LARGE))
    response = bound.get(message("Content-Encoding: gzip\r\n", body))
    assert response.body == body and "Content-Length" not in response.headers


@pytest.mark.parametrize("coding", ["identity", "gzip", "br", "zstd"])
def test_a_body_that_is_changed_loses_its_checksums(bound, coding):
    filler = text(1000 if coding == "identity" else 800_000)
    fields = f"Content-Encoding: {coding}\r\n{STORED}x-amz-checksum-crc32: AAAAAA==\r\n"
    response = bound.get(message(fields, ENCODERS[coding](filler + bound.value)))
    assert response.body == filler + bound.placeholder
    assert not {"Content-MD5", "x-amz-checksum-crc32"} & set(response.headers)


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_value_far_into_a_compressed_body_cuts_it_off_well_before(bound, coding):
    before = ENCODERS[coding](filler := text(LARGE))
    body = ENCODERS[coding](filler + bound.value + filler[:9999])
    bound.answer(reply := message(f"Content-Encoding: {coding}\r\n{STORED}", body))
    with bound.send() as client:
        arrived = remainder(client)
    assert reply.startswith(arrived) and 0 < len(arrived) < len(before) - 128 * 1024
    assert "holds a secret" in bound.box.recorded(outcome=AUDIT_OUTCOME_FAILED)[0].reason


def open_stream(bound, coding, kind):
    client, origin = bound.send(), bound.accept()
    fields = f"Content-Type: {kind}\r\nContent-Encoding: {coding}\r\nTransfer-Encoding: chunked"
    origin.sendall(head := f"HTTP/1.1 200 OK\r\n{fields}\r\n\r\n".encode())
    assert receive(client, b"\r\n\r\n") == head
    return client, origin


@pytest.mark.parametrize("kind", ["text/event-stream", "application/x-ndjson"])
@pytest.mark.parametrize("coding", FLUSHING)
def test_each_compressed_event_arrives_before_the_next_is_sent(bound, coding, kind):
    client, origin = open_stream(bound, coding, kind)
    for piece in flushed(coding, [b"data: %d\n\n" % n for n in range(20)]):
        origin.sendall(chunk := chunks([piece]))
        assert receive(client, len(chunk)) == chunk


def test_so_does_one_with_a_partial_flush(bound):
    client, origin = open_stream(bound, "gzip", "text/event-stream")
    for piece in flushed("gzip", [b"data: 1\n\n", b"data: 2\n\n"], zlib.Z_PARTIAL_FLUSH):
        origin.sendall(chunk := chunks([piece]))
        assert receive(client, len(chunk)) == chunk


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_value_in_a_later_event_is_redacted_and_the_stream_goes_on(bound, coding):
    client, origin = open_stream(bound, coding, "text/event-stream")
    inflater = zlib.decompressobj(47)
    events = [b"data: 1\n\n", b"data: %s\n\n" % bound.value, b"data: 3\n\n"]

    def decoded():
        size = int(receive(client, b"\r\n"), 16)
        return inflater.decompress(receive(client, size + 2)[:-2])

    *pieces, end = flushed(coding, events)
    for event, piece in zip(events, pieces, strict=True):
        origin.sendall(chunks([piece]))
        assert decoded() == event.replace(bound.value, bound.placeholder)
    origin.sendall(chunks([end, b""]))
    assert decoded() == b"" and inflater.eof


def ranged(body, fields):
    def reply(request):
        first, last = re.search(r"(?i)range: bytes=(\d*)-(\d*)", request).groups()
        span = range(len(body))[
            int(first or f"-{last}") : int(last) + 1 if first and last else None
        ]
        described = f"Content-Range: bytes {span[0]}-{span[-1]}/{len(body)}\r\n"
        return message(fields + described, body[span[0] : span[-1] + 1], "206 Partial Content")

    return reply


@pytest.mark.parametrize("header", ["Range", "x-ms-range"])
def test_a_range_keeps_only_the_checksums_that_still_hold(bound, header):
    body = text(10_000)
    reply = ranged(body, "Repr-Digest: sha-256=:AA==:\r\n")
    part = bound.get(reply, f"{header}: bytes=5000-5009\r\n")
    assert (part.status, part.body) == (206, body[5000:5010])
    assert "Repr-Digest" in part.headers and "Content-MD5" not in part.headers
    bound.answer(reply)
    with bound.send(f"{header}: bytes=0-\r\n") as client:
        whole = reply("range: bytes=0-")
        assert receive(client, len(whole)) == whole


def parts(bound, reply, spans):
    """Each on a connection of its own, which the gateway may leave for another."""
    for first, last in spans:
        bound.answer(reply)
        bound.answer(reply)
        with bound.send(f"Range: bytes={first}-{last}\r\n") as client:
            yield parsed(client)


def test_ranges_of_a_compressed_object_cost_a_few_passes_over_it(bound):
    body, step = ENCODERS["gzip"](text(4_000_000)), 50_000
    spans = [(at, at + step - 1) for at in range(0, len(body), step)]
    got = list(parts(bound, ranged(body, f"Content-Encoding: gzip\r\n{STORED}"), spans))
    assert {part.status for part in got} == {206} and b"".join(part.body for part in got) == body
    assert len(spans) > 40 and sum("bytes=0-\r" in each for each in bound.requests) <= 6


def test_what_was_found_clean_does_not_cover_another_version_or_a_new_value(rig, bound):
    def status(plain, tag):
        reply = ranged(gzip.compress(plain, 0), f'Content-Encoding: gzip\r\nETag: "{tag}"\r\n')
        bound.answer(lambda request: served[0](request))
        bound.answer(lambda request: served[0](request))
        served[:] = [reply]
        with suppress(OSError, http.client.HTTPException), bound.send(wanted) as client:
            return parsed(client).status
        return None

    served, wanted, filler = [], "Range: bytes=5000-5099\r\n", text(5000)
    other = b"n" * len(bound.value)
    assert status(filler + other + filler, 1) == 206
    assert status(filler + bound.value + filler, 2) != 206
    rig.vault.RotateSecret(name="TOKEN", scope=bound.box.scope, value=other.decode())
    assert eventually(lambda: status(filler + other + filler, 1) != 206)


def test_a_range_is_asked_for_again_if_a_longer_value_came_meanwhile(rig, bound):
    longer = text(2000)
    reply = ranged(b" " * 5000 + longer + b" " * 5000, "")
    with bound.send("Range: bytes=5500-5599\r\n") as client:
        origin = bound.accept()
        rig.vault.RotateSecret(name="TOKEN", scope=bound.box.scope, value=longer.decode())
        assert eventually(lambda: bound.get(message("", longer)).body == bound.placeholder)
        bound.answer(reply)
        origin.sendall(reply(bound.requests[0]))
        assert parsed(client).body == b"*" * 100


def test_grpc_messages_stay_compressed(bound):
    packed = gzip.compress(text(1000))
    body = (b"\1" + len(packed).to_bytes(4) + packed + b"\0\0\0\0\2ok") * 2
    fields = "Content-Type: application/grpc-web+proto\r\ngrpc-encoding: gzip\r\n"
    assert arrives_whole(bound, message(fields, body))
    assert bound.get(message(fields, body * 999)).body == body * 999


def test_a_request_that_needs_no_change_gets_none(bound):
    fields = "accept-encoding:  identity\r\nrange: bytes=0-\r\nX-Last: 1\r\n"
    bound.get(message("", b"ok"), fields)
    assert bound.requests[0].endswith(fields + "\r\n")


@pytest.mark.parametrize("size", [800_000, LARGE])
def test_over_http2(rig, guest, size):
    box, body = guest("api.test", secret="api.test"), ENCODERS["gzip"](text(size))
    fields = {"Content-Encoding": "gzip", "ETag": '"v1"', "Accept-Ranges": "bytes"}
    with patch.dict(rig.internet.sites, {"api.test": lambda _: Response(body, headers=fields)}):
        head, _, arrived = box.curl("https://api.test/", "--http2", "-i").partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/2 200") and b"content-length: %d" % len(body) in head
    assert arrived == body
