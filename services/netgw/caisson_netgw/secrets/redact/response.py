"""Keeps secret values out of one response from a bound host."""

import asyncio
from collections.abc import Iterator, Sequence

from caisson_netgw.io.fair_share import Share
from caisson_netgw.policy.refusal import limited
from caisson_netgw.protocols.messages import Body, Field, Request, Response
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact import ranges
from caisson_netgw.secrets.redact.decompress import DECODERS, LARGE_WINDOWS, decoders
from caisson_netgw.secrets.redact.filters import Filter, ending, through, whole
from caisson_netgw.secrets.redact.grpc import MessageScrubber
from caisson_netgw.secrets.redact.matcher import Needles
from caisson_netgw.secrets.redact.stream import SLICE, Scrubber
from caisson_netgw.secrets.redact.websocket import FrameScrubber

# Up to this length a body is read whole, so that it can pass unchanged if it holds no value.
_SMALL = 256 * 1024
_SMALL_DECODED = 2 * 1024 * 1024
_MAX_LARGE_BUFFERS = 24
_SEARCHABLE = frozenset({*DECODERS, b"identity"})
_SEARCHABLE_WHEN_BUSY = _SEARCHABLE - LARGE_WINDOWS
_ACCEPT_HEADERS = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")
_TEXT_MARKS = (b"text/", b"json", b"xml", b"javascript", b"yaml", b"urlencoded")


class Shield:
    def __init__(self, needles: Needles, share: Share, request: Request) -> None:
        """Changes the request, if need be, to ask only for what can be searched."""
        self._needles = needles
        self._share = share
        self._large_buffers = 0
        usable = _SEARCHABLE_WHEN_BUSY if share.load > _MAX_LARGE_BUFFERS else _SEARCHABLE
        for name in filter(request.values.__contains__, _ACCEPT_HEADERS):
            offers = request.tokens(name)
            known = [offer for offer in offers if offer.partition(b";")[0].strip() in usable]
            if known != offers:
                request.put(name.title(), b", ".join(known) or b"identity")
        request.drop(b"sec-websocket-extensions")
        self._wanted = ranges.widen(request, needles.reach)

    def close(self) -> None:
        self._count_large_buffers(-self._large_buffers)

    def head(self, response: Response) -> None:
        response.reason = self._needles.scrub(response.reason)
        if (fields := self._needles.scrub_fields(response.fields)) is not response.fields:
            response.set_fields(fields)

    def frames(self, response: Response) -> Filter:
        if b"sec-websocket-extensions" in response.values:
            raise BadMessage("takes up a WebSocket extension that was not offered")
        return FrameScrubber(self._needles)

    async def body(self, response: Response, body: Body) -> Body:
        """Returns what to send in place of the body, and changes the head to fit."""
        needles = self._needles
        if ranges.is_partial(response) and (response.has_body or self._wanted):
            trim = ranges.narrow(response, self._wanted)
            return _Filtered(body, needles, [Scrubber(needles, same_length=True), trim])
        if not response.has_body:
            if b"content-encoding" in response.values:
                # How well an echo compresses would tell how much of a guess is right.
                response.drop(b"content-length")
            return body
        codings = response.tokens(b"content-encoding")
        filters = decoders(codings)
        kind = response.values.get(b"content-type", b"text/").partition(b";")[0].lower()
        start = b""
        if _is_enveloped(kind):
            inner = response.tokens(b"grpc-encoding") + response.tokens(b"connect-content-encoding")
            scrubber: Filter = MessageScrubber(needles, inner, self._count_large_buffers)
        elif response.length is None:
            scrubber = Scrubber(needles)
        elif response.length <= _SMALL:
            start = await _read_all(body)
            decoded = whole(decoders(codings), start, _SMALL_DECODED) if filters else b""
            if decoded is not None and not (needles.found_in(decoded) or needles.found_in(start)):
                return _Filtered(body, needles, [], start)
            if not filters and len(start) <= SLICE:
                start = needles.scrub(start)
                response.set_length(len(start))
                return _Filtered(body, needles, [], start)
            scrubber = Scrubber(needles)
        elif not filters and not any(mark in kind for mark in _TEXT_MARKS):
            # A download keeps its Content-Length.
            return _Filtered(body, needles, [Scrubber(needles, same_length=True)])
        else:
            scrubber = Scrubber(needles)
        self._count_large_buffers(sum(coding in LARGE_WINDOWS for coding in codings))
        response.drop(b"content-encoding")
        response.set_length(None)
        return _Filtered(body, needles, [*filters, scrubber], start)

    def _count_large_buffers(self, more: int) -> None:
        if self._share.large_buffers + more > _MAX_LARGE_BUFFERS:
            raise limited(
                "decompression-cap",
                f"{_MAX_LARGE_BUFFERS} large responses are being decompressed for the sandbox.",
            )
        self._share.large_buffers += more
        self._large_buffers += more


def _is_enveloped(kind: bytes) -> bool:
    enveloped = kind.startswith((b"application/grpc", b"application/connect+"))
    return enveloped and not kind.startswith(b"application/grpc-web-text")


async def _read_all(body: Body) -> bytes:
    gathered = bytearray()
    while data := await body.read():
        gathered += data
    return bytes(gathered)


class _Filtered:
    """`start` is what was already read from the body."""

    def __init__(
        self, body: Body, needles: Needles, filters: Sequence[Filter], start: bytes = b""
    ) -> None:
        self._body = body
        self._needles = needles
        self._filters = filters
        self._pieces: Iterator[bytes] = through(filters, start)
        self._steps = 0
        self._ended = False

    @property
    def ready(self) -> bool:
        # A filter may keep all that it is given, and the head must not wait for it.
        return not self._filters and self._body.ready

    @property
    def trailers(self) -> list[Field]:
        return self._needles.scrub_fields(self._body.trailers)

    async def read(self) -> bytes:
        while True:
            for piece in self._pieces:
                if self._steps:
                    await asyncio.sleep(0)  # One chunk can inflate to gigabytes.
                self._steps += 1
                if piece:
                    return piece
            if self._ended:
                return b""
            data = await self._body.read()
            self._ended = not data
            self._pieces = through(self._filters, data) if data else ending(self._filters)
            self._steps = 0
