import base64
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import parse_host
from caisson_netgw.policy import recorded_requests, recorded_responses
from caisson_netgw.policy.recorded_requests import Bound
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols import git_fetch, syntax
from caisson_netgw.secrets.neutral import Swap, neutral_for
from caisson_proto.netgw.v1.recorded_pb2 import RecordedHead

MINE, YOURS = (b"caisson_placeholder_" + digit * 32 for digit in (b"c", b"2"))
NAMES = [
    "Accept",
    "accept",
    "Range",
    "If-Range",
    "If-None-Match",
    "User-Agent",
    "Cookie",
    "Connection",
    "X-A",
]
VALUES = ["a", "a, b", "b", "pip/1", "pip/2 x", "close", "X-A", "bytes=0-1"]
heads = st.builds(
    "{} {} HTTP/{}\r\nHost: {}\r\n{}\r\n".format,
    st.sampled_from(["GET", "HEAD"]),
    st.sampled_from(["/a", "/a?b", "/A"]),
    st.sampled_from(["1.0", "1.1"]),
    st.sampled_from(["a.test", "A.test.:443"]),
    st.lists(
        st.builds("{}: {}\r\n".format, st.sampled_from(NAMES), st.sampled_from(VALUES)), max_size=3
    ).map("".join),
)


def prepared(head, bound=()):
    """What the host is sent, and the keys."""
    request = syntax.parse_request(head if isinstance(head, bytes) else head.encode())
    recorded_requests.normalise(request, parse_host("a.test"), 443, True, b"")
    return syntax.format_request(request), recorded_requests.keys(request, True, b"", bound)


@given(st.lists(heads, min_size=20, max_size=60))
def test_requests_have_one_key_exactly_if_the_host_cannot_tell_them_apart(many):
    pairs = {(sent, keys[-1]) for sent, keys in map(prepared, many)}
    assert len(pairs) == len({sent for sent, _ in pairs}) == len({key for _, key in pairs})


def test_the_key_is_that_of_recordings_already_stored():
    head = b"GET /a?b HTTP/1.1\r\nHost: a.test\r\nUser-Agent: pip/1\r\nX-Key: %s\r\n\r\n" % MINE
    assert (
        prepared(head, [Bound("KEY", 1, MINE)])[1][0].hex()[:32]
        == "64d0a03e209fe49b87f3c8af519fdecf"
    )


@pytest.mark.parametrize(
    "login", [b"Bearer %s".__mod__, lambda p: b"Basic " + base64.b64encode(b"x:" + p)]
)
def test_a_secret_is_in_the_key_by_its_name_which_no_guest_can_spell(login):
    def key(text, *bound):
        head = b"GET / HTTP/1.1\r\nHost: a.test\r\nAuthorization: %s\r\n\r\n" % login(text)
        return prepared(head, bound)[1][0]

    mine = Bound("KEY", 1, MINE)
    assert key(MINE, mine) == key(YOURS, Bound("KEY", 1, YOURS))
    others = [
        key(MINE),
        key(YOURS, mine),
        key(MINE, Bound("KEY", 2, MINE)),
        key(MINE, Bound("KEY", 1, b"")),
        key(MINE, Bound("OTHER", 1, MINE)),
        key(neutral_for({"KEY": MINE})[MINE], mine),
    ]
    if login(b"").startswith(b"Basic"):
        others.append(key(b"\0KEY\0", mine))
    assert key(MINE, mine) not in others


@given(
    st.lists(st.sampled_from([MINE, YOURS, MINE[:9], MINE[:30], b"c", b"a", b" "])).map(b"".join),
    st.lists(st.integers(0, 400)).map(sorted),
)
def test_placeholders_are_swapped_however_a_body_is_split(body, cuts):
    swap = Swap({MINE: YOURS})
    pieces = [swap.feed(body[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(pieces) + swap.feed(b"", last=True) == swap.whole(body)
    assert swap.whole(b"a" + MINE + b"c") == b"a" + YOURS + b"c"


def lines(*texts):
    return b"".join(t if t.isdigit() else b"%04x%s" % (len(t) + 4, t) for t in texts)


def test_git_is_asked_the_same_by_each_version():
    want = b"want " + b"a" * 40
    new = lines(
        b"command=fetch", b"agent=git/2.50-Linux", b"session-id=1\n", b"0001", want, b"0000"
    )
    assert git_fetch.without_agent(new) == lines(b"command=fetch", b"0001", want, b"0000")
    old = lines(want + b" thin-pack agent=git/1.9 filter\n", b"0000", b"done\n")
    assert git_fetch.without_agent(old) == lines(want + b" thin-pack filter\n", b"0000", b"done\n")
    assert git_fetch.ends_whole(lines(b"packfile\n", b"\1PACK", b"0000"))
    assert not git_fetch.ends_whole(lines(b"packfile\n", b"\1PACK", b"\3aborting"))


@given(st.binary() | st.text("0123456789abcdef").map(str.encode))
def test_other_bodies_stay_as_they_are(body):
    assert git_fetch.without_agent(body) == body


def test_gzip_is_bounded_and_must_be_whole():
    packed = gzip.compress(bytes(1 << 20))
    assert len(git_fetch.gunzipped(packed, 100)) == 101
    for bad in (packed[:-1], packed + packed, b"plain"):
        with pytest.raises(syntax.BadMessage):
            git_fetch.gunzipped(bad, 2 << 20)


@given(st.integers(0, 9), st.from_regex(r"bytes=[0-9]?-[0-9]?(,1-2)?", fullmatch=True))
def test_a_part_is_what_its_head_says(size, wanted):
    request = syntax.parse_request(b"GET / HTTP/1.1\r\nRange: %s\r\n\r\n" % wanted.encode())
    response = syntax.parse_response(
        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size, b"GET"
    )
    start = recorded_responses.narrow(request, response)
    if response.status == 200:
        assert (start, response.length) == (0, size)
        return
    first, last = wanted[6:].split("-")
    part = range(size)[int(first) : int(last or size) + 1] if first else range(size)[-int(last) :]
    assert range(start, start + response.length) == part
    assert response.values[b"content-range"] == b"bytes %d-%d/%d" % (part[0], part[-1], size)


@given(st.binary())
def test_a_head_that_is_not_one_is_refused(stored):
    with pytest.raises(Refusal, match=r"cannot be read|newer format"):
        recorded_responses.decode(stored, b"GET")


def test_a_newer_format_is_refused():
    head = RecordedHead(format_version=2, head=b"HTTP/1.1 200 OK\r\n\r\n")
    with pytest.raises(Refusal, match="newer format"):
        recorded_responses.decode(head.SerializeToString(), b"GET")
