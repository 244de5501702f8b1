"""No compressed byte is cleared before what it decodes to is known to be clean."""

import gzip
import random
import zlib

import brotli
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.decompress import Inflater, decoders
from caisson_netgw.secrets.redact.filters import whole
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.recompress import Deflater
from caisson_netgw.secrets.redact.scanner import LAG, Scanner
from caisson_netgw.secrets.redact.stream import StreamRedactor
from tests.support.testbed.codings import FLUSHING, flushed

VALUE = b"tok_0123456789abcdef"
LINE_ENDS = (b"\n",)
events = st.lists(
    st.text("ab {}", max_size=300).map(lambda t: f"data: {t}\n\n".encode()), max_size=5
)


def scanner(coding, endings=()):
    matcher = SecretMatcher()
    matcher.add_values([(VALUE, b"<placeholder>", 0)])
    return Scanner(matcher, decoders([coding.encode()]), StreamRedactor(matcher), endings)


def feed(scanner, data, size):
    for at in range(0, len(data), size):
        if not scanner.stopped:
            list(scanner.feed(data[at : at + size]))


@pytest.mark.parametrize("coding", FLUSHING)
@given(events, st.integers(1, 400))
def test_each_event_is_cleared_at_its_flush(coding, events, size):
    *pieces, end = flushed(coding, events)
    scan, fed = scanner(coding, LINE_ENDS if coding == "br" else ()), b""
    for number, piece in enumerate(pieces, 1):
        feed(scan, piece, size)
        fed += piece
        # Brotli's flush can end in padding, which the guest does not need.
        assert scan.cleared >= len(fed) - 2 * (coding == "br")
        (decoder,) = decoders([coding.encode()])
        assert b"".join(decoder.feed(fed[: scan.cleared])) == b"".join(events[:number])
    feed(scan, end, size)
    list(scan.end())
    assert (scan.cleared, scan.stopped) == (len(fed + end), False)


@pytest.mark.parametrize("coding", FLUSHING)
@given(events, st.integers(1, len(VALUE)), st.integers(1, 60))
def test_a_flush_inside_a_value_clears_none_of_it(coding, events, at, size):
    pieces = list(flushed(coding, [*events, b"data: " + VALUE[:at], VALUE[at:] + b"\n\n"]))
    scan = scanner(coding, LINE_ENDS if coding == "br" else ())
    for piece in pieces:
        feed(scan, piece, size)
    assert scan.stopped
    if cleared := b"".join(pieces)[: scan.cleared]:
        decoded = b"".join(decoders([coding.encode()])[0].feed(cleared))
        assert (b"".join(events) + b"data: ").startswith(decoded)


@pytest.mark.parametrize("coding", FLUSHING)
@pytest.mark.parametrize("endings", [(), (b"",)])
@pytest.mark.parametrize(
    "filler", [b"line of text\n" * 99, random.Random(0).randbytes(999)], ids=len
)
def test_wherever_the_input_stops_no_start_of_a_value_is_cleared(coding, endings, filler):
    data = b"".join(flushed(coding, [filler + b" " + VALUE + b" " + filler]))
    for stop in range(1, len(data)):
        scan = scanner(coding, () if coding == "zstd" else endings)
        feed(scan, data[:stop], stop)
        cleared = data[: scan.cleared]
        decoded = b"".join(decoders([coding.encode()])[0].feed(cleared)) if cleared else b""
        assert len(decoded) <= len(filler) + 1 and VALUE[:3] not in cleared
        # The tables at the start of a compressed block describe the value too.
        assert endings or cleared.endswith(decoded)


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", lambda data: gzip.compress(data, 1)),
        ("br", lambda data: brotli.compress(data, quality=1)),
        ("zstd", zstandard.compress),
    ],
)
def test_with_no_flush_it_clears_a_block_behind(coding, compress):
    text = random.Random(0).randbytes(1 << 20).hex().encode()
    clean, scan = compress(text), scanner(coding)
    for at in range(0, len(clean) - 50_000, 50_000):
        feed(scan, clean[at : at + 50_000], 50_000)
        assert at + 50_000 - scan.cleared <= 2 * LAG
    scan = scanner(coding)
    feed(scan, compress(text + VALUE + text), 50_000)
    assert scan.stopped and 0 < scan.cleared < len(clean) - LAG // 2


def test_what_only_looks_like_a_flush_is_none():
    stored = zlib.compress(b"a\n\0\0\xff\xff" + VALUE, 0)
    scan = scanner("deflate")
    feed(scan, stored[: stored.index(VALUE)], 99)
    assert scan.cleared == 0


def test_a_value_outside_the_compressed_data_is_found():
    named = bytearray(gzip.compress(b"clean\n"))
    named[3], named[10:10] = 8, VALUE + b"\0"
    skipped = zstandard.compress(b"clean\n") + b"P*M\x18" + len(VALUE).to_bytes(4, "little") + VALUE
    for coding, data in (("gzip", bytes(named)), ("zstd", skipped)):
        feed(scan := scanner(coding), data, 999)
        list(scan.end())
        assert scan.stopped and not scan.cleared


def test_padding_after_the_start_of_a_value_is_not_held_without_end():
    start, _ = flushed("gzip", [VALUE[:5]])
    with pytest.raises(BadMessage):
        feed(scanner("gzip"), start + b"\0\0\0\xff\xff" * (LAG // 2), 65536)


@pytest.mark.parametrize("bits", [31, 15, -15, 9])
@given(events, st.binary(max_size=99))
def test_a_stream_can_be_carried_on_from_any_flush(bits, events, rest):
    host, inflater = zlib.compressobj(wbits=bits), Inflater(gzip=bits == 31)
    start = b"".join(host.compress(event) + host.flush(zlib.Z_SYNC_FLUSH) for event in events)
    if start:
        list(inflater.feed(start))
    carried = start + whole([Deflater(inflater)], rest, 1 << 20)
    assert zlib.decompress(carried, bits if start or bits == 31 else 15) == b"".join(events) + rest
