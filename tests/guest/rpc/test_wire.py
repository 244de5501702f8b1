from collections import deque
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.rpc import wire

frames = st.builds(
    wire.Frame, st.integers(wire.HELLO, wire.CREDIT), st.integers(0, 2**32 - 1), st.binary()
)


def decode(data, step):
    decoder, found = wire.Decoder(1000), []
    try:
        for at in range(0, len(data), step):
            decoder.feed(data[at : at + step])
            found += iter(decoder.next_frame, None)
    except wire.ProtocolError as error:
        found.append(str(error))
    return found


@given(st.lists(frames), st.integers(1, 100))
def test_frames_survive_any_split(sent, step):
    assert decode(b"".join(wire.encode(*frame) for frame in sent), step) == sent


@given(st.lists(st.binary() | frames.map(lambda frame: wire.encode(*frame)), min_size=1))
def test_garbage_means_the_same_whole_or_a_byte_at_a_time(parts):
    data = b"".join(parts)
    assert decode(data, len(data) + 1) == decode(data, 1)


@given(st.lists(st.integers(0, 20_000), max_size=6), st.integers())
def test_large_frames_survive_pieces_of_mixed_sizes(sizes, seed):
    random = Random(seed)
    sent = [(wire.MESSAGE, 1, random.randbytes(size)) for size in sizes]
    data = b"".join(wire.encode(*frame) for frame in sent)
    decoder, found = wire.Decoder(20_000), []
    while data:
        step = random.choice([1, 9, 700, 5000, 30_000, decoder.missing])
        decoder.feed(data[:step])
        data = data[step:]
        found += iter(decoder.next_frame, None)
    assert found == sent


def test_a_payload_that_is_fed_whole_is_not_copied():
    decoder, payload = wire.Decoder(1 << 20), bytes(1 << 20)
    decoder.feed(wire.encode_header(wire.MESSAGE, 1, len(payload)))
    assert decoder.next_frame() is None
    assert decoder.missing == len(payload)
    decoder.feed(payload)
    assert decoder.next_frame().payload is payload
    assert decoder.missing == 0


def test_an_oversized_frame_is_refused_by_its_header():
    assert decode(wire.encode(wire.MESSAGE, 1, bytes(1000)), 9) == [(wire.MESSAGE, 1, bytes(1000))]
    assert decode(wire.encode(wire.MESSAGE, 1, bytes(1001))[:9], 9) == [
        "it sent a frame of 1001 bytes"
    ]


def test_the_bytes_of_version_1_never_change():
    assert wire.encode_hello() == b"\1\0\0\0\0\0\0\0\x0bcaisson\0\0\0\1"
    assert wire.encode_open(2, "a.B", b"x") == b"\2\0\0\0\2\0\0\0\5a.B\0x"
    assert (wire.MESSAGE, wire.END, wire.CANCEL, wire.CREDIT) == (3, 4, 5, 6)
    assert (wire.WINDOW, wire.MESSAGE_OVERHEAD, wire.MIN_CREDIT) == (524288, 256, 131072)


@given(st.lists(st.sampled_from(["arrive", "consume", "credit"]) | st.integers(0, 600_000)))
def test_honest_peers_stay_within_the_window_and_never_deadlock(steps):
    sending, receiving = wire.SendWindow(), wire.ReceiveWindow(1)
    in_flight, queued, credits = deque(), deque(), deque()
    for step in [*steps, *(last for last in ("arrive", "consume", "credit") for _ in steps)]:
        if isinstance(step, int) and sending.is_open:
            in_flight.append(bytes(step))
            sending.spend(in_flight[-1])
        elif step == "arrive" and in_flight:
            queued.append(in_flight.popleft())
            receiving.arrive(queued[-1])
        elif step == "consume" and queued and (credit := receiving.consume(queued.popleft())):
            credits.append(decode(credit, 13)[0].payload)
        elif step == "credit" and credits:
            sending.credit(credits.popleft())
        assert sum(map(len, list(queued)[:-1])) < wire.WINDOW
    assert sending.is_open


@pytest.mark.parametrize("credit", [b"", (1).to_bytes(4), (wire.WINDOW).to_bytes(4), bytes(8)])
def test_credit_that_is_not_due_is_refused(credit):
    window = wire.SendWindow()
    window.spend(bytes(wire.MIN_CREDIT))
    with pytest.raises(wire.ProtocolError):
        window.credit(credit)
    window.credit(wire.MIN_CREDIT.to_bytes(4))
