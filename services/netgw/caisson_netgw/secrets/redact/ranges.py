"""Range requests to a bound host, which could otherwise fetch a value a few bytes at a time.

The gateway asks for a margin more on each side, redacts all that it gets, and cuts the margins off.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from caisson_netgw.protocols.http import HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.filters import BodyFilter

_RANGE = re.compile(rb"bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.IGNORECASE)


@dataclass(frozen=True)
class RequestedRange:
    # Negative counts from the end.
    first: int
    last: int | None
    margin: int


def widen(request: HttpRequest, margin: int) -> RequestedRange | None:
    """Several ranges become a request for the whole, which is an answer that HTTP allows."""
    request.drop(b"request-range")
    text = request.values.get(b"range", b"")
    if b"bytes" not in text.lower():
        return None
    match = _RANGE.fullmatch(text)
    if (
        not match
        or (match[3] and not int(match[3]))
        or (match[2] and int(match[2]) < int(match[1]))
    ):
        request.drop(b"range", b"if-range")
        return None
    if match[3]:
        requested = RequestedRange(-int(match[3]), None, margin)
        wider = b"%d" % (requested.first - margin)
    else:
        requested = RequestedRange(int(match[1]), int(match[2]) if match[2] else None, margin)
        end = b"" if requested.last is None else b"%d" % (requested.last + margin)
        wider = b"%d-%s" % (max(0, requested.first - margin), end)
    request.put(b"Range", b"bytes=" + wider)
    # A slice of a compressed body cannot be searched.
    request.put(b"Accept-Encoding", b"identity")
    return requested


def is_partial(response: HttpResponse) -> bool:
    """Ranges of other units, such as rows, cut no value in two."""
    described = response.values.get(b"content-range")
    if described is None:
        return response.status == 206
    return 200 <= response.status < 300 and b"bytes" in described.lower()


class Trim(BodyFilter):
    def __init__(self, skip: int, keep: int) -> None:
        self._skip = skip
        self._keep = keep

    def feed(self, data: bytes) -> Iterator[bytes]:
        kept = data[self._skip : self._skip + self._keep]
        self._skip = max(0, self._skip - len(data))
        self._keep -= len(kept)
        yield kept


def narrow(response: HttpResponse, requested: RequestedRange | None) -> Trim:
    """Rewrites the head to what the guest asked for, and returns what cuts the body to match."""
    match = _CONTENT_RANGE.fullmatch(response.values.get(b"content-range", b""))
    encoded = set(response.tokens(b"content-encoding")) - {b"identity"}
    if not requested or not match or encoded:
        raise BadMessage("is a part in which the gateway cannot look for secrets")
    start, end = int(match[1]), int(match[2])
    size = end + 1 if match[3] == b"*" else int(match[3])
    first = max(0, size + requested.first) if requested.first < 0 else requested.first
    if first >= size and match[3] != b"*":
        response.status, response.reason = 416, b" Range Not Satisfiable"
        response.put(b"Content-Range", b"bytes */%d" % size)
        response.set_length(0)
        return Trim(0, 0)
    last = end if match[3] != b"*" and end == size - 1 else end - requested.margin
    if requested.last is not None:
        last = min(last, requested.last)
    if first > last or (start and first < start + requested.margin):
        raise BadMessage("is not the range that was asked for")
    response.put(b"Content-Range", b"bytes %d-%d/%s" % (first, last, match[3]))
    response.set_length(last - first + 1)
    return Trim(first - start, last - first + 1)
