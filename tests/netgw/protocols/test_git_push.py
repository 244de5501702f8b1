import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.protocols.git import MAX_HEAD_BYTES, Command, PushParser
from caisson_netgw.protocols.syntax import BadMessage
from tests.support.testbed.forge import ZERO, pkt

ONE = "1" * 40
LINE = f"{ZERO} {ONE} refs/heads/a"
BEGIN, END = "-----BEGIN PGP SIGNATURE-----\n", "push-cert-end\n"
CERTIFICATE = ["push-cert\0", "certificate version 0.1\n", "\n", f"{LINE}\n", BEGIN]
_ids = st.sampled_from([ZERO, ONE])
_refs = st.text("ab-\xe9", min_size=1).map(lambda name: f"refs/heads/{name}".encode("latin-1"))


@given(
    st.lists(st.builds(Command, _ids, _ids, _refs), min_size=1, max_size=4),
    st.integers(0, 2),
    st.booleans(),
    st.integers(1, 200),
)
def test_a_push_reads_the_same_in_pieces_of_any_size(commands, shallows, signed, size):
    lines = [f"{c.old} {c.new} {c.ref.decode('latin-1')}" for c in commands]
    if signed:
        lines = [*CERTIFICATE[:3], *(f"{line}\n" for line in lines), BEGIN, "\n", "AA==\n", END]
    lines[0] = lines[0].rstrip("\0") + "\0 report-status"
    head = b"".join(map(pkt, [f"shallow {ONE}\n"] * shallows + lines)) + b"0000"
    parser, body = PushParser(), head + b"PACK"
    pieces = (body[at : at + size] for at in range(0, len(body), size))
    assert next(filter(None, map(parser.feed, pieces))) == (commands, {b"report-status"}, False)
    assert parser.length == len(head) and body.startswith(parser.received)


@pytest.mark.parametrize(
    "lines",
    [
        *([LINE + tail] for tail in ("/../main", "/", ".lock", " b", "\r", "\n\n", "@{1}", "\0\0")),
        [LINE.replace(ONE, "1" * 64)],
        [LINE.replace(ONE, "A" * 40)],
        [LINE.replace("refs/heads/a", "HEAD")],
        [LINE, f"{LINE}\0push-options"],
        [LINE, f"shallow {ONE}"],
        [LINE, *CERTIFICATE, END],
        [""],
        CERTIFICATE,
        [*CERTIFICATE, END, LINE],
        [*CERTIFICATE, f"{LINE}\n", END],
        [*CERTIFICATE, BEGIN, END],
        [*CERTIFICATE[:2], f"pusher a\n\n{LINE}\n", *CERTIFICATE[2:], END],
        [f"shallow {ONE}"] * (MAX_HEAD_BYTES // 50),
    ],
    ids=lambda lines: str(len(lines)),
)
def test_what_servers_could_read_in_two_ways_is_refused(lines):
    with pytest.raises(BadMessage):
        PushParser().feed(b"".join(map(pkt, lines)) + b"0000")


@pytest.mark.parametrize("prefix", [b"0001", b"0002", b"0003", b"+05a", b"0x5a", b"ffff"])
def test_a_length_is_four_plain_digits(prefix):
    with pytest.raises(BadMessage):
        PushParser().feed(prefix)
