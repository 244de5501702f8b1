"""Keeps secret values out of one response from a bound host."""

import asyncio
from collections.abc import Iterator, Sequence

from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.policy.refusal import limited
from caisson_netgw.protocols.http import Body, Field, HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact import ranges
from caisson_netgw.secrets.redact.decompress import DECODERS, LARGE_WINDOWS, decoders
from caisson_netgw.secrets.redact.filters import BodyFilter, ending, through, whole
from caisson_netgw.secrets.redact.grpc import GrpcRedactor
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import SLICE, StreamRedactor
from caisson_netgw.secrets.redact.websocket import WebSocketRedactor

# Up to this length a body is read whole, so that it can pass unchanged if it holds no value.
_SMALL = 256 * 1024
_SMALL_DECODED = 2 * 1024 * 1024
_MAX_LARGE_BUFFERS = 24
_SEARCHABLE = frozenset({*DECODERS, b"identity"})
_SEARCHABLE_WHEN_BUSY = _SEARCHABLE - LARGE_WINDOWS
_ACCEPT_HEADERS = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")
_TEXT_MARKS = (b"text/", b"json", b"xml", b"javascript", b"yaml", b"urlencoded")


class ResponseRedactor:
    def __init__(self, matcher: SecretMatcher, share: FairShare, request: HttpRequest) -> None:
        """Changes the request, if need be, to ask only for what can be searched."""
        self._matcher = matcher
        self._share = share
        self._large_buffers = 0
        usable = _SEARCHABLE_WHEN_BUSY if share.load > _MAX_LARGE_BUFFERS else _SEARCHABLE
        for name in filter(request.values.__contains__, _ACCEPT_HEADERS):
            offers = request.tokens(name)
            known = [offer for offer in offers if offer.partition(b";")[0].strip() in usable]
            if known != offers:
                request.put(name.title(), b", ".join(known) or b"identity")
        request.drop(b"sec-websocket-extensions")
        self._range = ranges.widen(request, matcher.reach)

    def close(self) -> None:
        self._count_large_buffers(-self._large_buffers)

    def head(self, response: HttpResponse) -> None:
        response.reason = self._matcher.redact(response.reason)
        if (fields := self._matcher.redact_fields(response.fields)) is not response.fields:
            response.set_fields(fields)

    def frames(self, response: HttpResponse) -> BodyFilter:
        if b"sec-websocket-extensions" in response.values:
            raise BadMessage("takes up a WebSocket extension that was not offered")
        return WebSocketRedactor(self._matcher)

    async def body(self, response: HttpResponse, body: Body) -> Body:
        """Returns what to send in place of the body, and changes the head to fit."""
        matcher = self._matcher
        if ranges.is_partial(response) and (response.has_body or self._range):
            trim = ranges.narrow(response, self._range)
            return _Filtered(body, matcher, [StreamRedactor(matcher, same_length=True), trim])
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
            redactor: BodyFilter = GrpcRedactor(matcher, inner, self._count_large_buffers)
        elif response.length is None:
            redactor = StreamRedactor(matcher)
        elif response.length <= _SMALL:
            start = await _read_all(body)
            decoded = whole(decoders(codings), start, _SMALL_DECODED) if filters else b""
            if decoded is not None and not (matcher.found_in(decoded) or matcher.found_in(start)):
                return _Filtered(body, matcher, [], start)
            if not filters and len(start) <= SLICE:
                start = matcher.redact(start)
                response.set_length(len(start))
                return _Filtered(body, matcher, [], start)
            redactor = StreamRedactor(matcher)
        elif not filters and not any(mark in kind for mark in _TEXT_MARKS):
            # A download keeps its Content-Length.
            return _Filtered(body, matcher, [StreamRedactor(matcher, same_length=True)])
        else:
            redactor = StreamRedactor(matcher)
        self._count_large_buffers(sum(coding in LARGE_WINDOWS for coding in codings))
        response.drop(b"content-encoding")
        response.set_length(None)
        return _Filtered(body, matcher, [*filters, redactor], start)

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
        self, body: Body, matcher: SecretMatcher, filters: Sequence[BodyFilter], start: bytes = b""
    ) -> None:
        self._body = body
        self._matcher = matcher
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
        return self._matcher.redact_fields(self._body.trailers)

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
