"""Fetches a registry's index on a sandbox's behalf, and holds it while it is read.

The request is the gateway's own, so that no header of the guest's can choose what comes back. It
passes the policy, the audit log, the secrets and the recordings like any other.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, closing

import zstandard

from caisson_lib.policy import Host
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols.http import Field, HttpRequest, HttpResponse, field
from caisson_netgw.protocols.json_reader import JsonReader
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy.interceptors.buffers import Reservation
from caisson_netgw.proxy.interceptors.interface import Exchange
from caisson_netgw.proxy.session import HttpSession
from caisson_netgw.secrets.redact.decompress import decoders
from caisson_netgw.secrets.redact.filters import BodyFilter, ending, through
from caisson_proto.api.v1.audit_pb2 import AuditRecord

_MAX_INDEX_BYTES = 512 * 1024 * 1024
_MAX_HELD_BYTES = 64 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_PIECE_BYTES = 64 * 1024
_ERROR_HEADERS = (b"content-type", b"www-authenticate", b"retry-after", b"caisson-")


class IndexRequest(HttpRequest):
    """Its response is not filtered, and never reaches the guest."""

    __slots__ = ()


class NoIndex(Exception):
    """The registry, or the gateway, answered with an error. The guest may see that."""

    def __init__(self, response: HttpResponse, body: bytes) -> None:
        fields = [each for each in response.fields if each[0].startswith(_ERROR_HEADERS)]
        self.response = HttpResponse(response.status, response.reason, b"1.1", fields)
        self.body = body


class Index:
    """Stands in for the guest's side of the request. A large index is held compressed."""

    ready = True
    reusable = False

    def __init__(self, reservation: Reservation) -> None:
        self.trailers: list[Field] = []
        self.response: HttpResponse | None = None
        self.error: BadMessage | Refusal | None = None
        self._reservation = reservation
        self._filters: Sequence[BodyFilter] = []
        self._pieces: list[tuple[bytes, bool]] = []
        self._unpacked = bytearray()
        self.size = self._held = 0

    @property
    def answered(self) -> bool:
        return self.response is not None

    def pieces(self) -> Iterator[bytes]:
        for piece, compressed in self._pieces:
            yield zstandard.decompress(piece) if compressed else piece
        yield bytes(self._unpacked)

    def reader(self) -> JsonReader:
        return JsonReader(self.pieces())

    async def read(self) -> bytes:
        return b""

    def respond(self, response: HttpResponse) -> None:
        if response.status >= 200:
            self._filters = decoders(response.tokens(b"content-encoding"))
            self.response = response

    def flush(self) -> None:
        pass

    async def drain(self) -> None:
        pass

    async def write(self, data: bytes) -> None:
        await self._keep(through(self._filters, data))

    async def finish(self, trailers: list[Field]) -> None:
        await self._keep(ending(self._filters))

    async def _keep(self, pieces: Iterator[bytes]) -> None:
        try:
            for piece in pieces:
                await self._reservation.grow(len(piece))
                self.size += len(piece)
                self._unpacked += piece
                if len(self._unpacked) >= _PIECE_BYTES:
                    self._pack()
                    await asyncio.sleep(0)
        except (BadMessage, Refusal) as error:
            self.error = error
            raise

    def _pack(self) -> None:
        large = self._reservation.large
        # A copy, as zstandard's result keeps all the room that it might have needed.
        piece = bytes(
            memoryview(zstandard.compress(self._unpacked, 1) if large else self._unpacked)
        )
        self._pieces.append((piece, large))
        self._unpacked.clear()
        self._held += len(piece)
        if self.size > _MAX_INDEX_BYTES or self._held > _MAX_HELD_BYTES:
            raise BadMessage("is too large for the gateway to hide releases from")


async def look_up(
    exchange: Exchange, reservation: Reservation, host: str, path: str, accept: bytes
) -> Index:
    """Raises `NoIndex`, `BadMessage` or `Refusal`."""
    session, index = exchange.session, Index(reservation)
    fields = [field(b"Host", host.encode()), field(b"User-Agent", b"caisson-gateway")]
    fields += [field(b"Accept", accept), field(b"Accept-Encoding", b"gzip")]
    async with AsyncExitStack() as stack:
        if (exchange.host.text, session.port, session.tls) == (host, 443, True):
            # For private packages.
            fields += [each for each in exchange.request.fields if each[0] == b"authorization"]
        else:
            record = AuditRecord(host=host, port=443, trace_id=exchange.record.trace_id)
            session = HttpSession(session.sandbox, record, Host(host), http2=False)
            stack.enter_context(closing(session.origins))
            await stack.enter_async_context(session.tasks)
        request = IndexRequest(b"GET", path.encode(), b"2" if session.http2 else b"1.1", fields)
        try:
            await exchange.send(session, index, request)
        except OSError:
            if index.error:
                raise index.error from None
            raise
    assert index.response
    if index.response.status >= 400:
        body = b"".join(index.pieces()) if index.size <= _MAX_ERROR_BYTES else b""
        raise NoIndex(index.response, body)
    if index.response.status != 200:
        raise BadMessage("is not the index that was asked for")
    return index
