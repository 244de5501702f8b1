from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson import errors
from caisson._model.rest import EventParser
from caisson._model.retry import NotSentError, Retry
from caisson._model.units import mebibytes, seconds
from caisson._text import printable
from caisson.cli.commands.execute import expand
from caisson.cli.output import duration_text


@pytest.mark.parametrize(
    ("size", "expected"),
    [(512, 512), ("512", 512), ("512M", 512), (" 2 gb ", 2048), ("1.5GiB", 1536), ("1k", 1)],
)
def test_sizes(size, expected):
    assert mebibytes(size) == expected


@pytest.mark.parametrize(
    ("duration", "expected"),
    [("90", 90), ("90S", 90), ("1h 30m", 5400), ("250ms", 0.25), ("off", 0), (timedelta(1), 86400)],
)
def test_durations(duration, expected):
    assert seconds(duration) == expected


@pytest.mark.parametrize("text", ["", "-1", "1x", "1,5G", "1e3", "nan", "1h30", "G", "9" * 5000])
def test_nonsense_is_neither_a_size_nor_a_duration(text):
    for parse in (mebibytes, seconds):
        with pytest.raises(errors.InvalidArgumentError):
            parse(text)


@given(st.text("0123456789. -msgGhkib\n", max_size=12))
def test_any_text_gives_a_number_or_a_clear_error(text):
    for parse, least in ((mebibytes, 1), (seconds, 0)):
        try:
            assert parse(text) >= least
        except errors.InvalidArgumentError as error:
            assert repr(text) in str(error)


@given(st.integers(0, 2**32 - 1))
def test_a_printed_duration_reads_back(count):
    assert seconds(duration_text(count)) == count


@given(st.text(st.characters(exclude_categories=())))
def test_no_text_reaches_a_terminal_unprintable(text):
    assert printable(text).isprintable()
    assert printable(text, lines=True).replace("\n", "").isprintable()


def test_ordinary_text_is_left_alone():
    assert printable("naïve 日本語 C:\\x") == "naïve 日本語 C:\\x"


@given(
    st.lists(
        st.tuples(st.sampled_from([b"", b"end"]), st.from_regex(rb"[ -~]{0,9}", fullmatch=True))
    ),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(1, 40),
)
def test_events_are_the_same_however_the_stream_is_split(events, newline, step):
    stream = b"".join(
        b": keep-alive\n\n" + b"event: %b\n" % name * bool(name) + b"data: %b\n\n" % data
        for name, data in events
    ).replace(b"\n", newline)
    parser = EventParser()
    chunks = [stream[start : start + step] for start in range(0, len(stream), step)]
    assert [event for chunk in chunks for event in parser.feed(chunk)] == events


def test_an_endless_event_is_refused():
    parser = EventParser()
    with pytest.raises(errors.LimitExceededError):
        for _ in range(33):
            list(parser.feed(bytes(1 << 20)))


@given(st.sampled_from([NotSentError, errors.UnavailableError]), st.booleans(), st.booleans())
def test_retries_are_safe_and_finite(kind, repeatable, contacted):
    retry, now = Retry(60, repeatable=repeatable), 0.0
    while (delay := retry.delay(kind(), now, contacted=contacted)) is not None:
        now += delay
    if repeatable or kind is NotSentError:
        assert 0 <= now - (60 if contacted else 2) <= 2
    else:
        assert now == 0


def test_only_secrets_are_expanded():
    argv = ["https://x:$TOKEN@h", "${TOKEN}s", "$TOKENS", "$HOME", "${TOKEN", "$", "$token"]
    looked_up = []

    def look_up(name):
        looked_up.append(name)
        return r"$TOKEN\1"

    expanded = expand(argv, ["TOKEN", "UNUSED"], look_up)
    assert expanded == [r"https://x:$TOKEN\1@h", r"$TOKEN\1s", *argv[2:]]
    assert looked_up == ["TOKEN"]
