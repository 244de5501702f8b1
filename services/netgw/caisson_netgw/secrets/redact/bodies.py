"""What the guest is sent in place of a host's body."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from caisson_netgw.protocols.http import Body, Field
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.filters import BodyFilter, Redactor, ending, through
from caisson_netgw.secrets.redact.recompress import Deflater
from caisson_netgw.secrets.redact.scanner import Scanner

_MAX_WRITE = 256 * 1024


class FilteredBody:
    """`start` is what was already read from the body."""

    def __init__(
        self,
        body: Body,
        filters: Sequence[BodyFilter],
        trailers: Callable[[list[Field]], list[Field]],
        start: bytes = b"",
    ) -> None:
        self._body = body
        self._filters = filters
        self._trailers = trailers
        self._pieces: Iterator[bytes] = through(filters, start)
        self._steps = 0
        self._ended = False

    @property
    def ready(self) -> bool:
        # A filter may keep all that it is given, and the head must not wait for it.
        return not self._filters and self._body.ready

    @property
    def trailers(self) -> list[Field]:
        return self._trailers(self._body.trailers)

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


class ScannedBody:
    """A compressed body as it came, each byte once the scanner has cleared it.

    If a value turns up, the rest is redacted and compressed afresh where the coding allows that.
    Elsewhere the response is cut off.
    """

    ready = False

    def __init__(
        self, body: Body, scanner: Scanner, redactor: Callable[[], Redactor] | None, start: bytes
    ) -> None:
        self._body = body
        self._scanner = scanner
        self._redactor = redactor
        self._unscanned = start
        self._sent = 0
        self._rest: Body | None = None
        self.held = bytearray()
        self.ended = False

    @property
    def trailers(self) -> list[Field]:
        return self._body.trailers

    async def look_ahead(self, limit: int, deadline: float, last_deadline: float) -> None:
        """Reads before the head is sent, while the head can still be changed.

        It waits for the host until the later deadline if it holds bytes and none has cleared.
        """
        while not (self.ended or self._scanner.stopped) and len(self.held) <= limit:
            stuck = self.held and not self._scanner.cleared
            try:
                async with asyncio.timeout_at(last_deadline if stuck else deadline) as timeout:
                    data = await self._next()
            except TimeoutError:
                if timeout.expired():
                    return
                raise
            await self._scan(data)

    async def read(self) -> bytes:
        scanner = self._scanner
        while not self._rest:
            if size := min(scanner.cleared - self._sent, _MAX_WRITE):
                data = bytes(self.held[:size])
                del self.held[:size]
                self._sent += size
                return data
            if scanner.stopped:
                self._rest = self._carry_on()
            elif self.ended:
                return b""
            else:
                await self._scan(await self._next())
        return await self._rest.read()

    async def _next(self) -> bytes:
        data, self._unscanned = self._unscanned, b""
        return data or await self._body.read()

    async def _scan(self, data: bytes) -> None:
        self.held += data
        self.ended = not data
        for step, _ in enumerate(self._scanner.feed(data) if data else self._scanner.end()):
            if step:
                await asyncio.sleep(0)

    def _carry_on(self) -> Body:
        inflater = self._scanner.resumable
        if not (inflater and self._redactor):
            raise BadMessage("holds a secret or a compression bomb, and has partly been passed on")
        filters = [inflater, self._redactor(), Deflater(inflater)]
        return FilteredBody(self._body, filters, list, bytes(self.held))
