"""Whole responses, in any coding, cut and flushed anywhere."""

import asyncio
from contextlib import suppress
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.protocols.http import HttpRequest, HttpResponse, field
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.decompress import decoders
from caisson_netgw.secrets.redact.filters import through
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.response import ResponseRedactor
from tests.support.testbed.codings import FLUSHING, flushed

VALUE, PLACEHOLDER = b"TOKEN0123456789", b"<placeholder>"
texts = st.lists(st.sampled_from([b"data: ", b"\n\n", b"ab" * 50, VALUE]), max_size=12).map(
    b"".join
)
places = st.lists(st.integers(0, 400), max_size=8)


class Host:
    ready, trailers = False, ()

    def __init__(self, pieces):
        self._pieces = iter(pieces)

    async def read(self):
        # Twice, so that a deadline that has passed comes first.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return next(self._pieces, b"")


def cut(data, places):
    return [data[a:b] for a, b in pairwise([0, *sorted(places), len(data)]) if data[a:b]]


async def received(response, pieces):
    """What the guest gets, and whether it is complete."""
    matcher, got = SecretMatcher(), b""
    matcher.add_values([(VALUE, PLACEHOLDER, 0)])
    share = FairShare()
    redactor = ResponseRedactor(matcher, share, HttpRequest(b"GET", b"/", b"1.1", []))
    body = await redactor.body(response, Host(pieces))
    complete = False
    with suppress(BadMessage):
        while data := await body.read():
            got += data
        complete = True
    redactor.close()
    assert share.large_buffers == 0
    return got, complete


@settings(max_examples=400)
@given(texts, st.sampled_from(FLUSHING), places, places, st.sampled_from(["sized", "events", ""]))
def test_it_is_unchanged_or_redacted_or_cut_off_before_a_value(text, coding, flushes, cuts, kind):
    sent = b"".join(flushed(coding, cut(text, flushes)))
    fields = [field(b"Content-Encoding", coding.encode())]
    fields += [field(b"Content-Type", b"text/event-stream")] * (kind == "events")
    response = HttpResponse(200, b"", b"1.1", fields)
    response.has_body = True
    response.set_length(len(sent) if kind == "sized" else None)
    head = response.fields
    got, complete = asyncio.run(received(response, cut(sent, cuts)))
    decoded = b"".join(through(decoders(response.tokens(b"content-encoding")), got))
    if VALUE not in text:
        assert (response.fields, got, complete) == (head, sent, True)
    elif complete:
        assert decoded == text.replace(VALUE, PLACEHOLDER)
    else:
        assert kind == "events" and text.partition(VALUE)[0].startswith(decoded)
        assert sent.startswith(got) and VALUE[:4] not in got
