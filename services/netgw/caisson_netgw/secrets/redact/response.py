"""Keeps secret values out of one response from a bound host, and leaves any other as it is."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from caisson_netgw.io.fair_share import FairShare
from caisson_netgw.policy.refusal import limited
from caisson_netgw.protocols.http import Body, Field, HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact import digests, ranges
from caisson_netgw.secrets.redact.bodies import FilteredBody, ScannedBody
from caisson_netgw.secrets.redact.compressed_ranges import CleanStart, NotedBody, is_stored
from caisson_netgw.secrets.redact.decompress import (
    DECODERS,
    LARGE_WINDOWS,
    Decoder,
    applied,
    decoders,
)
from caisson_netgw.secrets.redact.filters import BodyFilter, Redactor, whole
from caisson_netgw.secrets.redact.grpc import GrpcRedactor
from caisson_netgw.secrets.redact.matcher import ExtendedMatcher, SecretMatcher
from caisson_netgw.secrets.redact.ranges import RequestedRange
from caisson_netgw.secrets.redact.scanner import Scanner
from caisson_netgw.secrets.redact.stream import SLICE, StreamRedactor
from caisson_netgw.secrets.redact.websocket import WebSocketRedactor

# Up to this length a body is read whole, so that its head can be made to fit it.
_SMALL = 256 * 1024
_SMALL_DECODED = 2 * 1024 * 1024
# How much of a compressed body is searched before its head is sent, and how long that may wait.
_LOOK_AHEAD = 4 * 1024 * 1024
_PATIENCE_SECONDS = 5.0
_STREAM_PATIENCE_SECONDS = 0.5
_MAX_LARGE_BUFFERS = 24
_SEARCHABLE = frozenset({*DECODERS, b"identity"})
_SEARCHABLE_WHEN_BUSY = _SEARCHABLE - LARGE_WINDOWS
_ACCEPT_HEADERS = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")


class ResponseRedactor:
    def __init__(
        self, matcher: SecretMatcher, share: FairShare, request: HttpRequest, margin: int = 0
    ) -> None:
        """Changes the request, if need be, to ask only for what can be searched.

        `margin` is the length of the longest that will be given to `hide`.
        """
        self._matcher = self._shared = matcher
        self._share = share
        self._request = request
        self._large_buffers = 0
        usable = _SEARCHABLE_WHEN_BUSY if share.load > _MAX_LARGE_BUFFERS else _SEARCHABLE
        for name in filter(request.values.__contains__, _ACCEPT_HEADERS):
            offers = request.tokens(name)
            known = [offer for offer in offers if offer.partition(b";")[0].strip() in usable]
            if known != offers:
                request.put(name.title(), b", ".join(known) or b"identity")
        request.drop(b"sec-websocket-extensions")
        self._range = ranges.widen(request, matcher.reach + margin)
        # Of an S3 object, one of whose parts is being fetched as a range.
        self._parts_count = b""

    def hide(self, replacements: dict[bytes, bytes]) -> None:
        """Names what this response alone must not show, besides the sandbox's values."""
        self._matcher = ExtendedMatcher(self._shared, replacements)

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
        """Returns what to send in place of the body, and changes the head to fit.

        Raises `AskAgain` if it has changed the request, which should then be sent once more.
        """
        codings = applied(response.tokens(b"content-encoding"))
        if ranges.is_partial(response):
            if self._parts_count:
                response.put(ranges.PARTS_COUNT, self._parts_count)
            if self._range:
                return await self._part(response, body, codings, self._range)
            if response.has_body and not ranges.part_of(response).is_whole:
                self._parts_count = response.values.get(ranges.PARTS_COUNT, b"")
                self._range = ranges.unnumber(self._request, response, self._matcher.reach)
                self._ask_again(self._range)
        if not response.has_body:
            if codings and not is_stored(response) and response.tokens(b"content-length") != [b"0"]:
                response.drop(b"content-length")
            return body
        start = b""
        if small := response.length is not None and response.length <= _SMALL:
            start = await _read_all(body)
            if await self._is_clean(response, codings, start):
                return self._filtered(body, [], start)
        if codings:
            return await self._compressed(response, body, codings, start)
        if small and not _is_enveloped(response):
            response.drop(*digests.ALL)
            if len(start) <= SLICE:
                start = self._matcher.redact(start)
                response.set_length(len(start))
                return self._filtered(body, [], start, stale=digests.ALL)
            response.set_length(None)
        elif _is_enveloped(response) and _message_codings(response):
            response.set_length(None)
        redactor = self._redactor(response, same_length=response.length is not None)
        return self._filtered(body, [redactor], start, changed=lambda: redactor.changed)

    async def _is_clean(self, response: HttpResponse, codings: list[bytes], data: bytes) -> bool:
        """Also false if telling would take long."""
        if self._matcher.found_in(data) or len(codings) > 1:
            return False
        if _is_enveloped(response):
            if codings:
                return False
            messages = self._redactor(response)
            for _ in messages.feed(data):
                await asyncio.sleep(0)
            messages.end()
            return not messages.changed
        if not codings:
            return True
        decoded = whole(_decoders(response, codings), data, _SMALL_DECODED)
        return decoded is not None and not self._matcher.found_in(decoded)

    async def _compressed(
        self, response: HttpResponse, body: Body, codings: list[bytes], start: bytes
    ) -> Body:
        keeps_length = response.length is not None and is_stored(response)
        scanner = self._scanner(response, codings)
        redactor = None if keeps_length else partial(self._redactor, response)
        scanned = ScannedBody(body, scanner, redactor, start)
        await self._look_ahead(response, scanned)
        if scanner.stopped:
            filters = [*_decoders(response, codings), self._redactor(response)]
            response.drop(b"content-encoding", *digests.ALL)
            response.set_length(None)
            return self._filtered(body, filters, bytes(scanned.held), stale=digests.ALL)
        if not (scanned.ended or keeps_length):
            response.set_length(None)
        return self._filtered(scanned, [], changed=lambda: scanner.stopped)

    async def _part(
        self, response: HttpResponse, body: Body, codings: list[bytes], requested: RequestedRange
    ) -> Body:
        matcher = self._matcher
        if codings:
            return await self._compressed_part(response, body, codings, requested)
        if requested.margin < matcher.reach and not ranges.part_of(response).is_whole:
            # A token was minted, or a value rotated, after the range was widened.
            self._range = replace(requested, margin=matcher.reach)
            self._ask_again(self._range)
        filters = [StreamRedactor(matcher, same_length=True), ranges.narrow(response, requested)]
        return self._filtered(body, filters, stale=digests.OF_PART)

    async def _compressed_part(
        self, response: HttpResponse, body: Body, codings: list[bytes], requested: RequestedRange
    ) -> Body:
        part = ranges.part_of(response)
        clean = CleanStart(self._matcher, self._request, response, part.size)
        if part.end < clean.length or (is_stored(response) and not response.has_body):
            return self._filtered(body, [ranges.narrow(response, requested)], stale=digests.OF_PART)
        if not part.is_whole:
            self._ask_again(replace(requested, first=0, last=None))
        scanner = self._scanner(response, codings)
        scanned = ScannedBody(body, scanner, None, b"")
        if not is_stored(response):
            # The head tells the size, so the whole must be known to be clean first.
            await self._look_ahead(response, scanned)
            if scanner.cleared != part.size:
                raise ranges.unsearchable_part()
        trim = ranges.narrow(response, requested)
        return self._filtered(NotedBody(scanned, clean, trim.until), [trim])

    def _ask_again(self, wider: RequestedRange) -> NoReturn:
        if self._request.method not in (b"GET", b"HEAD") or self._request.has_body:
            raise ranges.unsearchable_part()
        wider.put_in(self._request)
        raise ranges.AskAgain()

    async def _look_ahead(self, response: HttpResponse, scanned: ScannedBody) -> None:
        now = asyncio.get_running_loop().time()
        deadline = last_deadline = now + _PATIENCE_SECONDS
        if response.length is None:
            deadline = now + _STREAM_PATIENCE_SECONDS
            if _is_event_stream(response):
                deadline = last_deadline = now
        await scanned.look_ahead(_SMALL, deadline, last_deadline)
        if len(scanned.held) > _SMALL:
            # Half are left for the responses that cannot do without one.
            if not self._large_buffers and self._share.large_buffers < _MAX_LARGE_BUFFERS // 2:
                self._count_large_buffers(1)
            if self._large_buffers:
                await scanned.look_ahead(_LOOK_AHEAD, deadline, last_deadline)

    def _scanner(self, response: HttpResponse, codings: list[bytes]) -> Scanner:
        steps = _decoders(response, codings)
        self._count_large_buffers(sum(coding in LARGE_WINDOWS for coding in codings))
        # Brotli's flushes cannot be told, nor deflate's partial ones. Zstandard's always can.
        endings: tuple[bytes, ...] = ()
        if response.length is None and b"zstd" not in codings:
            if _is_event_stream(response):
                endings = (b"\n", b"\r")
            elif b"br" in codings:
                endings = (b"",)
        return Scanner(self._matcher, steps, self._redactor(response), endings)

    def _redactor(self, response: HttpResponse, *, same_length: bool = False) -> Redactor:
        if _is_enveloped(response):
            codings = _message_codings(response)
            return GrpcRedactor(self._matcher, codings, self._count_large_buffers)
        return StreamRedactor(self._matcher, same_length=same_length)

    def _filtered(
        self,
        body: Body,
        filters: Sequence[BodyFilter],
        start: bytes = b"",
        *,
        stale: frozenset[bytes] = frozenset(),
        changed: Callable[[], bool] = bool,
    ) -> Body:
        """Trailers lose the `stale` checksums, and all of them if the body has `changed`."""

        def trailers(fields: list[Field]) -> list[Field]:
            dropped = digests.ALL if changed() else stale
            return self._matcher.redact_fields([each for each in fields if each[0] not in dropped])

        return FilteredBody(body, filters, trailers, start)

    def _count_large_buffers(self, more: int) -> None:
        if self._share.large_buffers + more > _MAX_LARGE_BUFFERS:
            raise limited(
                "decompression-cap",
                f"{_MAX_LARGE_BUFFERS} large responses are being decompressed for the sandbox.",
            )
        self._share.large_buffers += more
        self._large_buffers += more


def _decoders(response: HttpResponse, codings: list[bytes]) -> list[Decoder]:
    """An uploader can label anything as gzip."""
    return decoders(codings, lenient=is_stored(response))


def _kind(response: HttpResponse) -> bytes:
    return response.values.get(b"content-type", b"").lower()


def _is_event_stream(response: HttpResponse) -> bool:
    return _kind(response).startswith(b"text/event-stream")


def _is_enveloped(response: HttpResponse) -> bool:
    kind = _kind(response)
    enveloped = kind.startswith((b"application/grpc", b"application/connect+"))
    return enveloped and not kind.startswith(b"application/grpc-web-text")


def _message_codings(response: HttpResponse) -> list[bytes]:
    return applied(response.tokens(b"grpc-encoding") + response.tokens(b"connect-content-encoding"))


async def _read_all(body: Body) -> bytes:
    gathered = bytearray()
    while data := await body.read():
        gathered += data
    return bytes(gathered)
