"""Ranges of an object that is stored compressed, which can be decoded only from its start."""

import hashlib

from caisson_netgw.protocols.http import Body, Field, HttpRequest, HttpResponse
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.matcher import SecretMatcher

_OBJECTS_KEPT = 256


def is_stored(response: HttpResponse) -> bool:
    """Whether the host promises these same bytes to every request, so that they are no echo.

    How well an echo compresses would tell how much of a guess at a value is right.
    """
    tag = response.values.get(b"etag", b"W/")
    ranged = b"bytes" in response.tokens(b"accept-ranges") or response.status == 206
    return ranged and not tag.upper().startswith(b"W/")


class CleanStart:
    """How much of one object has been found clean, so that later ranges need not decode it."""

    def __init__(
        self, matcher: SecretMatcher, request: HttpRequest, response: HttpResponse, size: int | None
    ) -> None:
        # A new value replaces the matcher's table, and what is noted in the old one is lost.
        self._table = matcher.clean_starts if is_stored(response) else {}
        fields = [response.values.get(name) for name in (b"etag", b"content-encoding")]
        named = (request.values.get(b"host"), request.target, size, fields)
        self._key = hashlib.sha256(repr(named).encode()).digest()

    @property
    def length(self) -> int:
        return self._table.get(self._key, 0)

    def extend(self, length: int) -> None:
        self._table[self._key] = max(length, self._table.pop(self._key, 0))
        if len(self._table) > _OBJECTS_KEPT:
            del self._table[next(iter(self._table))]


class NotedBody:
    """The cleared start of an object, which is noted as it is read.

    It goes on to twice what the guest needs, so that reading an object range by range costs a few
    passes over it, and not one for each range.
    """

    ready = False

    def __init__(self, cleared: Body, clean: CleanStart, needed: int) -> None:
        self._cleared = cleared
        self._clean = clean
        self._needed = needed
        self._read = 0
        self.trailers: list[Field] = []

    async def read(self) -> bytes:
        if self._read >= 2 * self._needed:
            return b""
        try:
            data = await self._cleared.read()
        except BadMessage:
            if self._read < self._needed:
                raise
            return b""
        self._read += len(data)
        self._clean.extend(self._read)
        return data
