import base64
import gzip
import json
import zlib
from contextlib import suppress
from urllib.parse import quote

import brotli
import pytest
import zstandard
from hypothesis import assume, given
from hypothesis import strategies as st
from websockets.frames import Frame
from websockets.streams import StreamReader

from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HttpRequest, HttpResponse, field
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.inject import inject
from caisson_netgw.secrets.redact import ranges
from caisson_netgw.secrets.redact.decompress import decoders
from caisson_netgw.secrets.redact.filters import ending, through
from caisson_netgw.secrets.redact.grpc import GrpcRedactor
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import StreamRedactor
from caisson_netgw.secrets.redact.websocket import WebSocketRedactor, frame
from caisson_proto.vault.v1.gateway_pb2 import GrantedSecret

VALUE = b'ghp_s3cr/t+"v?lue>>'
PLACEHOLDER = b"caisson_placeholder_" + b"0f" * 16
ENCODERS = {
    b"gzip": gzip.compress,
    b"deflate": zlib.compress,
    b"br": brotli.compress,
    b"zstd": zstandard.compress,
}

bodies = st.lists(
    st.binary(max_size=12) | st.just(VALUE) | st.integers(1, 18).map(lambda size: VALUE[:size]),
    max_size=8,
).map(b"".join)
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=6)


def matcher(*values):
    made = SecretMatcher()
    made.add_values([(value, PLACEHOLDER, 0) for value in values or [VALUE]])
    return made


def cut(data, sizes):
    at = turn = 0
    while at < len(data):
        size = sizes[turn % len(sizes)]
        yield data[at : at + size]
        at, turn = at + size, turn + 1


def run(filters, data, sizes=(1 << 30,)):
    fed = [out for piece in cut(data, sizes) for out in through(filters, piece)]
    return b"".join([*fed, *ending(filters)])


@given(bodies, sizes)
def test_values_are_replaced_and_nothing_else_however_the_body_is_cut(body, sizes):
    assert run([StreamRedactor(matcher())], body, sizes) == body.replace(VALUE, PLACEHOLDER)
    masked = run([StreamRedactor(matcher(), same_length=True)], body, sizes)
    assert masked == body.replace(VALUE, PLACEHOLDER[: len(VALUE)])


@given(st.lists(st.text("XY", min_size=1, max_size=4), min_size=1), st.text("XY."), sizes)
def test_every_byte_of_overlapping_values_is_hidden(values, text, sizes):
    values, text = [value.encode() for value in values[:4]], text.encode()
    hidden = {
        at + offset
        for value in values
        for at in range(len(text))
        if text.startswith(value, at)
        for offset in range(len(value))
    }
    masked = run([StreamRedactor(matcher(*values), same_length=True)], text, sizes)
    changed = {at for at, (old, new) in enumerate(zip(text, masked, strict=True)) if old != new}
    assert changed == hidden
    assert run([StreamRedactor(matcher(*values))], text, sizes) == matcher(*values).redact(text)


@given(st.integers(1, len(VALUE) - 1))
def test_a_right_guess_waits_just_as_a_wrong_one_does(size):
    def shown(guess):
        return len(b"".join(StreamRedactor(matcher()).feed(b"echo " + guess)))

    assert shown(VALUE[:size]) == shown(VALUE[: size - 1] + b"Z")


@given(st.integers(1, len(VALUE) - 1), sizes)
def test_a_guess_made_into_a_secret_of_an_inner_scope_learns_nothing(size, sizes):
    both = SecretMatcher()
    both.add_values([(b"Bearer " + VALUE[:size], b"inner", 2), (VALUE, PLACEHOLDER, 1)])
    assert run([StreamRedactor(both)], b"Bearer " + VALUE, sizes) == b"Bearer " + PLACEHOLDER


@given(st.integers(1, 4), sizes)
def test_a_long_guess_shows_the_same_whether_it_is_right_or_wrong(size, sizes):
    def shown(guess):
        both = matcher()
        both.add_values([(b"k" * 20 + guess, b"inner", 1)])
        return run([StreamRedactor(both)], b"k" * 20 + VALUE, sizes)

    assert shown(VALUE[:size]) == shown(VALUE[: size - 1] + b"Z")


@given(sizes)
def test_an_outer_value_does_not_unmask_an_inner_one_that_it_is_part_of(sizes):
    layered = SecretMatcher()
    layered.add_values([(b"acme", b"<USER>", 0), (b"s3cr", b"<PART>", 1), (VALUE, b"<KEY>", 2)])
    layered.add_values([(b"e-0123456789abcdef-a", b"<EDGE>", 2)])
    assert run([StreamRedactor(layered)], b"acme " + VALUE, sizes) == b"<USER> <KEY>"
    assert (
        run([StreamRedactor(layered)], b"acme-0123456789abcdef-acme", sizes)
        == b"<USER><EDGE><USER>"
    )


@given(
    st.lists(st.tuples(st.text("XY", min_size=1, max_size=4), st.integers(0, 2)), max_size=5),
    st.text("XXXYYY.", max_size=60),
    st.booleans(),
    sizes,
)
def test_layers_give_the_same_however_the_body_is_cut(values, text, same_length, sizes):
    layered = SecretMatcher()
    layered.add_values([(value.encode(), b"<%d>" % depth, depth) for value, depth in values])
    clean = run([StreamRedactor(layered, same_length=same_length)], text.encode(), sizes)
    assert clean == layered.redact(text.encode(), same_length=same_length)
    assert not any(value.encode() in clean for value, _ in values)


def test_a_placeholder_is_not_searched_again():
    layered = SecretMatcher()
    layered.add_values([(b"c", PLACEHOLDER, depth) for depth in range(16)])
    assert layered.redact(b"c") == PLACEHOLDER


def test_an_event_is_never_held_back():
    assert list(StreamRedactor(matcher()).feed(b"data: ghp_\n\n")) == [b"data: ghp_\n\n"]


@given(st.binary(max_size=9), st.binary(max_size=9))
def test_base64_is_found_at_any_offset(before, after):
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        clean = matcher().redact(encode(before + VALUE + after))
        assert encode(before + VALUE)[len(before) * 4 // 3 + 2 : -4] not in clean


def test_json_and_url_escapes_are_found():
    escaped = json.dumps(VALUE.decode())[1:-1]
    for form in (escaped, escaped.replace("/", "\\/"), quote(VALUE, safe="")):
        assert matcher().redact(form.encode()) == PLACEHOLDER


@given(bodies, st.lists(st.sampled_from(list(ENCODERS)), min_size=1, max_size=3), sizes)
def test_stacked_codings_are_undone(body, codings, sizes):
    encoded = body
    for coding in codings:
        encoded = ENCODERS[coding](encoded)
    assert run(decoders(codings), encoded, sizes) == body
    with pytest.raises(BadMessage):
        run(decoders(codings), encoded[:-1], sizes)


@pytest.mark.parametrize("coding", ENCODERS)
def test_a_bomb_comes_out_in_small_steps(coding):
    encode = (
        (lambda data: brotli.compress(data, quality=1)) if coding == b"br" else ENCODERS[coding]
    )
    steps = [len(piece) for piece in through(decoders([coding]), encode(bytes(8 << 20)))]
    assert sum(steps) == 8 << 20 and max(steps) <= 512 << 10


def test_members_and_frames_follow_each_other_and_deflate_may_be_bare():
    for coding in (b"gzip", b"zstd"):
        assert run(decoders([coding]), ENCODERS[coding](b"a") + ENCODERS[coding](b"b")) == b"ab"
    assert run(decoders([b"deflate"]), zlib.compress(b"bare", wbits=-15), [1]) == b"bare"


@given(st.binary(max_size=80), sizes)
def test_noise_is_passed_or_refused_and_never_a_crash(noise, sizes):
    for filters in (
        *(decoders([coding]) for coding in ENCODERS),
        [WebSocketRedactor(matcher())],
        [GrpcRedactor(matcher(), [b"gzip"], abs)],
    ):
        with suppress(BadMessage):
            assert VALUE not in run(filters, noise + VALUE, sizes)


@given(st.lists(st.tuples(bodies, st.booleans()), max_size=4), sizes)
def test_grpc_messages_keep_their_lengths_and_never_wait(messages, sizes):
    def enveloped(message, compress=False):
        message = gzip.compress(message, mtime=0) if compress else message
        return bytes([compress]) + len(message).to_bytes(4) + message

    redactor = GrpcRedactor(matcher(), [b"gzip"], abs)
    for message, compress in messages:
        pieces = cut(enveloped(message, compress), sizes)
        clean = b"".join(out for piece in pieces for out in redactor.feed(piece))
        redacted = message.replace(VALUE, PLACEHOLDER[: len(VALUE)])
        assert clean == enveloped(redacted, compress and redacted == message)


@given(bodies, sizes, sizes)
def test_a_websocket_message_is_redacted_across_its_fragments(body, fragment_sizes, sizes):
    first, *rest = *cut(body, fragment_sizes), b""
    wire = frame(0x02, first) + frame(0x89, VALUE) + b"".join(frame(0, each) for each in rest)
    clean = run([WebSocketRedactor(matcher())], wire + frame(0x80, b""), sizes)
    reader = StreamReader()
    reader.feed_data(clean)
    frames = []
    while reader.buffer:
        with pytest.raises(StopIteration) as parsed:
            next(Frame.parse(reader.read_exact, mask=False))
        frames.append(parsed.value.value)
    (ping,) = (each for each in frames if each.opcode == 9)
    frames.remove(ping)
    assert ping.data == PLACEHOLDER
    assert [each.opcode for each in frames] == [2] + [0] * (len(frames) - 1)
    assert [each.fin for each in frames] == [False] * (len(frames) - 1) + [True]
    assert b"".join(each.data for each in frames) == body.replace(VALUE, PLACEHOLDER)


@given(bodies, sizes, sizes, st.sampled_from([0, 300_000]))
def test_websocket_frames_with_no_value_are_left_as_they_are(body, fragment_sizes, sizes, large):
    body = body.replace(VALUE, b".")
    first, *rest = *cut(body, fragment_sizes), b"x" * large
    roomy = b"\0\x7e\0\2ab"  # Its length takes more bytes than it needs.
    wire = frame(0x01, first) + b"".join(frame(0, each) for each in rest) + roomy + frame(0x80, b"")
    assert run([WebSocketRedactor(matcher())], wire * 2, [*sizes, large or 1]) == wire * 2


def test_a_ping_keeps_its_place_unless_it_would_have_to_wait():
    start, ping, end = frame(0x01, b"ghp_"), frame(0x89, b"?"), frame(0x80, b"other")
    assert run([WebSocketRedactor(matcher())], start + ping + end) == start + ping + end
    assert run([WebSocketRedactor(matcher())], start + ping) == ping
    with pytest.raises(BadMessage):
        run([WebSocketRedactor(matcher())], start + frame(0, b"") * 5000)


@given(st.integers(0, len(VALUE)), sizes)
def test_a_value_is_hidden_across_the_edge_of_a_large_frame(at, sizes):
    def wire(value):
        large = value[at:] + b"x" * 300_000 + value[:at]
        return frame(0x02, value[:at]) + frame(0, large) + frame(0x80, value[at:])

    clean = run([WebSocketRedactor(matcher())], wire(VALUE), [*sizes, 100_000])
    assert clean == wire(PLACEHOLDER[: len(VALUE)])


@given(bodies, st.integers(0, 60), st.none() | st.integers(0, 30), st.booleans(), sizes)
def test_a_range_is_that_slice_of_the_redacted_whole(body, first, extra, suffix, sizes):
    def sliced(header):
        start, _, end = header.removeprefix(b"bytes=").partition(b"-")
        return slice(int(start), int(end) + 1 if end else None) if start else slice(-int(end), None)

    asked = b"bytes=%d-%s" % (first, b"" if extra is None else b"%d" % (first + extra))
    asked = b"bytes=-%d" % (first + 1) if suffix else asked
    request = HttpRequest(b"GET", b"/", b"1.1", [field(b"Range", asked)])
    wanted = ranges.widen(request, matcher().reach)
    sent = range(len(body))[sliced(request.values[b"range"])]
    assume(sent)
    described = b"bytes %d-%d/%d" % (sent[0], sent[-1], len(body))
    response = HttpResponse(206, b"", b"1.1", [field(b"Content-Range", described)])
    filters = [StreamRedactor(matcher(), same_length=True), ranges.narrow(response, wanted)]
    expected = matcher().redact(body, same_length=True)[sliced(asked)]
    assert run(filters, body[sent[0] : sent[-1] + 1], sizes) == expected
    assert (response.status, response.length) == (206 if expected else 416, len(expected))


@pytest.mark.parametrize("described", [b"bytes 100-103/999", b"bytes 0-110/999", b"*"])
def test_a_part_without_its_margins_is_refused(described):
    wanted = ranges.widen(
        HttpRequest(b"GET", b"/", b"1.1", [field(b"Range", b"bytes=100-103")]), 30
    )
    with pytest.raises(BadMessage):
        ranges.narrow(HttpResponse(206, b"", b"1.1", [field(b"Content-Range", described)]), wanted)


def held(*names):
    binding = {"hosts": ["api.test"]}
    secrets = [
        Secret(GrantedSecret(name=n, value=f"value-of-{n}".encode(), binding=binding), f"<{n}>")
        for n in names
    ]
    known = SecretMatcher()
    known.add_values([(secret.value, secret.placeholder, secret.depth) for secret in secrets])
    return secrets, known


def test_two_secrets_in_one_login_both_stay_hidden():
    secrets, known = held("ID", "KEY", "UNUSED")
    shown = b"basic  " + base64.b64encode(b"<ID>:<KEY>")
    request = HttpRequest(b"GET", b"/", b"1.1", [field(b"Authorization", shown)])
    outgoing, used = inject(request, secrets, known)
    sent = outgoing.values[b"authorization"]
    assert base64.b64decode(sent[7:]) == b"value-of-ID:value-of-KEY"
    assert used == secrets[:2]
    assert known.redact(sent) == request.values[b"authorization"] == shown


@pytest.mark.parametrize("padding", [b"", b"u", b"u:"])
@pytest.mark.parametrize("size", range(2, 8))
def test_a_guess_made_into_a_login_learns_nothing(padding, size):
    def echo_after_trying(guess):
        secrets, known = held("KEY")

        def sent(login):
            header = field(b"Authorization", b"Basic " + base64.b64encode(padding + login))
            outgoing, _ = inject(HttpRequest(b"GET", b"/", b"1.1", [header]), secrets, known)
            return outgoing.values[b"authorization"]

        sent(b"<KEY>" + guess)
        return known.redact(sent(b"<KEY><KEY>" + b"." * 600))

    assert echo_after_trying(b"value-of"[:size]) == echo_after_trying(
        b"value-of"[: size - 1] + b"Z"
    )


def test_placeholders_neither_steer_nor_inflate_a_request():
    secrets, known = held("KEY")
    request = HttpRequest(b"GET", b"/<KEY>", b"1.1", [field(b"Host", b"<KEY>.api.test")])
    assert inject(request, secrets, known) == (request, [])
    with pytest.raises(Refusal):
        inject(HttpRequest(b"GET", b"/", b"1.1", [field(b"X", b"<KEY>")] * 17), secrets, known)


def test_values_that_are_given_again_do_not_push_out_older_ones():
    known = matcher(b"last-hours-token")
    for _ in range(10):
        known.add_values([(b"client-secret", PLACEHOLDER, 0), (b"new-token", PLACEHOLDER, 0)])
    assert known.found_in(b"last-hours-token")


def test_only_the_latest_retired_placeholders_are_searched_for():
    matcher, lasting = SecretMatcher(), (b"lasting-value", b"<lasting>", 0)
    for number in range(100):
        matcher.add_values([lasting, (b"value-%03d" % number, b"<%d>" % number, 0)])
    assert matcher.redact(b"lasting-value value-099 value-035") == b"<lasting> <99> <35>"
    assert not matcher.found_in(b"value-034")
