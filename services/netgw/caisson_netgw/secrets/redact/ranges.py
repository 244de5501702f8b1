"""Range requests to a bound host, which could otherwise fetch a value a few bytes at a time.

The gateway asks for a margin more on each side, redacts all that it gets, and cuts the margins off.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from caisson_netgw.protocols.http import HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact import digests
from caisson_netgw.secrets.redact.filters import BodyFilter

_RANGE = re.compile(rb"bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", re.IGNORECASE)
PARTS_COUNT = b"x-amz-mp-parts-count"


class AskAgain(BadMessage):
    """The request has been changed to get an answer that can be searched. Send it once more."""

    def __init__(self) -> None:
        super().__init__("is a part in which the gateway cannot look for secrets")


@dataclass(frozen=True)
class RequestedRange:
    # Negative counts from the end.
    first: int
    last: int | None
    margin: int
    header: bytes = b"Range"

    def put_in(self, request: HttpRequest) -> None:
        if self.first < 0:
            wider = b"%d" % (self.first - self.margin)
        else:
            end = b"" if self.last is None else b"%d" % (self.last + self.margin)
            wider = b"%d-%s" % (max(0, self.first - self.margin), end)
        request.put(self.header, b"bytes=" + wider)


class Part(NamedTuple):
    """What a response holds. `size` is that of the whole, if the host knows it."""

    start: int
    end: int
    size: int | None

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end + 1 == self.size


def widen(request: HttpRequest, margin: int) -> RequestedRange | None:
    """Several ranges become a request for the whole, which is an answer that HTTP allows."""
    request.drop(b"request-range")
    # Azure's storage has a header of its own, which wins.
    header = b"x-ms-range" if b"x-ms-range" in request.values else b"Range"
    text = request.values.get(header.lower(), b"")
    if b"bytes" not in text.lower():
        return None
    match = _RANGE.fullmatch(text)
    if (
        not match
        or (match[3] and not int(match[3]))
        or (match[2] and int(match[2]) < int(match[1]))
    ):
        request.drop(b"range", b"x-ms-range", b"if-range")
        return None
    first = -int(match[3]) if match[3] else int(match[1])
    requested = RequestedRange(first, int(match[2]) if match[2] else None, margin, header)
    requested.put_in(request)
    # The size of a compressed echo would show in Content-Range, or in which ranges exist.
    request.put(b"Accept-Encoding", b"identity")
    return requested


def unnumber(request: HttpRequest, response: HttpResponse, margin: int) -> RequestedRange:
    """A part that S3 gave by its number has no margins. Returns the range to ask for instead."""
    path, _, query = request.target.partition(b"?")
    pairs = query.split(b"&")
    kept = [each for each in pairs if not each.startswith(b"partNumber=")]
    if kept == pairs:
        raise unsearchable_part()
    request.target = b"?".join(filter(None, [path, b"&".join(kept)]))
    request.put(b"Accept-Encoding", b"identity")
    start, end, _ = part_of(response)
    return RequestedRange(start, end, margin)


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
        # Where in the body the last byte that is kept ends.
        self.until = skip + keep

    def feed(self, data: bytes) -> Iterator[bytes]:
        kept = data[self._skip : self._skip + self._keep]
        self._skip = max(0, self._skip - len(data))
        self._keep -= len(kept)
        yield kept


def part_of(response: HttpResponse) -> Part:
    if not (match := _CONTENT_RANGE.fullmatch(response.values.get(b"content-range", b""))):
        raise unsearchable_part()
    return Part(int(match[1]), int(match[2]), None if match[3] == b"*" else int(match[3]))


def unsearchable_part() -> BadMessage:
    return BadMessage("is a part in which the gateway cannot look for secrets")


def narrow(response: HttpResponse, requested: RequestedRange) -> Trim:
    """Rewrites the head to what the guest asked for, and returns what cuts the body to match."""
    start, end, size = part_of(response)
    first = requested.first
    if first < 0:
        first = max(0, (end + 1 if size is None else size) + first)
    last = end if end + 1 == size else end - requested.margin
    if requested.last is not None:
        last = min(last, requested.last)
    if (first, last) != (start, end):
        # They would be wrong, and one that ends inside a value would tell its first bytes.
        response.drop(*digests.OF_PART)
    if size is not None and first >= size:
        response.status, response.reason = 416, b" Range Not Satisfiable"
        response.put(b"Content-Range", b"bytes */%d" % size)
        response.set_length(0)
        return Trim(0, 0)
    if first > last or (start and first < start + requested.margin):
        raise BadMessage("is not the range that was asked for")
    total = b"*" if size is None else b"%d" % size
    response.put(b"Content-Range", b"bytes %d-%d/%s" % (first, last, total))
    response.set_length(last - first + 1)
    return Trim(first - start, last - first + 1)
