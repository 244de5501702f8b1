"""Reads and verifies the audit log."""

import asyncio
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import within
from caisson_proto.api.v1.audit_pb2 import (
    AuditRecord,
    ReadAuditResponse,
    SearchAuditRequest,
    SearchAuditResponse,
    VerifyAuditResponse,
)
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.db import audit, audit_gaps
from caisson_vault.model.audit_query import AuditQuery
from caisson_vault.model.hash_chain import Position, Row, end_of, missing
from caisson_vault.model.paging import DEFAULT_PAGE_SIZE, MAX_PAGE_BYTES, make_token, read_number

_PAGE = 500
_FOLLOW_SECONDS = 0.2
# Short enough for a call's deadline on a slow host.
MAX_VERIFIED = 50_000
MAX_SEARCHED = 20_000


class AuditReader:
    """Each call first chains what is pending, so that it sees all that was committed before it."""

    def __init__(self, db: AuditedDatabase) -> None:
        self._log = db.log
        self._db = db

    async def read(
        self,
        scope: str,
        sandbox_id: str,
        after: int = 0,
        last: int | None = None,
        *,
        follow: bool = False,
    ) -> AsyncIterator[ReadAuditResponse]:
        await self._db.flush()
        if last is not None:
            before = await self._db.query(audit.before_last, scope, sandbox_id, last)
            after = max(after, before)
        if follow:
            yield ReadAuditResponse(cursor=after)
        while True:
            # Records are chained in order, so none can turn up later at or below this one.
            newest = await self._db.query(audit.newest)
            while after < newest:
                page = await self._db.query(audit.bodies, scope, sandbox_id, after, newest, _PAGE)
                after = page[-1][0] if len(page) == _PAGE else newest
                if page:
                    yield ReadAuditResponse(records=[_parse(*row) for row in page], cursor=after)
            if not follow:
                return
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def search(self, scope: str, request: SearchAuditRequest) -> SearchAuditResponse:
        query, page = AuditQuery(request), SearchAuditResponse()
        size, weight = request.page_size or DEFAULT_PAGE_SIZE, 0
        before = read_number(request.page_token)
        if before is None:
            await self._db.flush()
            page.cursor = await self._db.query(audit.newest)
            before = page.cursor + 1
        for _ in range(MAX_SEARCHED // _PAGE):
            rows = await self._db.query(
                audit.backwards, scope, request.sandbox_id, request.after, before, _PAGE
            )
            for sequence, body in rows:
                if body is not None:
                    record = _parse(sequence, body)
                    if query.ends_at(record):
                        return page
                    if query.matches(record):
                        if len(page.records) == size or weight > MAX_PAGE_BYTES:
                            page.next_page_token = make_token(before)
                            return page
                        page.records.append(record)
                        weight += len(body)
                before = sequence
            if len(rows) < _PAGE:
                return page
        page.next_page_token = make_token(before)
        return page

    async def verify(self, scope: str, after: int) -> VerifyAuditResponse:
        """Checks every scope's records, as they share one chain, and counts those of `scope`."""
        await self._db.flush()
        checkpoint = self._log.checkpoint.position
        async with (
            self._db.connection() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            head, _ = await audit.end(connection, "head")
            if after > max(head.sequence, checkpoint.sequence, await audit.newest(connection)):
                raise CaissonError(
                    Reason.INVALID_ARGUMENT,
                    f"The log has not reached record {after}. Start after one that it has.",
                )
            result = VerifyAuditResponse(done=True, next_after=after)
            result.problem = await self._walk(connection, scope, checkpoint, result) or ""
        result.intact = not result.problem
        return result

    async def _position_at(self, connection: Connection, sequence: int) -> Position | None:
        """Or the end of the gap that the record is in."""
        if (link := await audit.link_at(connection, sequence)) is not None:
            return Position(sequence, link)
        gap = await audit_gaps.covering(connection, sequence)
        if gap and (gap.last.sequence == sequence or self._log.chain.is_genuine(gap)):
            return gap.last
        return None

    async def _walk(
        self, connection: Connection, scope: str, checkpoint: Position, result: VerifyAuditResponse
    ) -> str | None:
        chain = self._log.chain
        position, seal = await audit.end(connection, "start")
        if not chain.is_sealed("start", position, seal):
            return "The start of the log was moved."
        if result.next_after > position.sequence:
            resumed = await self._position_at(connection, result.next_after)
            if resumed is None:
                return missing(result.next_after, result.next_after)
            position = resumed
        elif await audit.any_up_to(connection, position.sequence):
            return "Records were added before the start of the log."
        stop = position.sequence + MAX_VERIFIED
        while rows := await audit.entries(connection, position.sequence, _PAGE):
            for row in rows:
                result.next_after = end_of(row).sequence
                if problem := chain.problem(position, row):
                    return problem
                position = end_of(row)
                result.records += isinstance(row, Row) and within(row.scope, scope)
            if position.sequence >= stop:
                result.done = False
                return None
        head, seal = await audit.end(connection, "head")
        if position.sequence < (newest := max(head.sequence, checkpoint.sequence)):
            return missing(position.sequence + 1, newest)
        if position != head or not chain.is_sealed("head", head, seal):
            return f"The log was cut after record {position.sequence}."
        if not await self._log.holds(connection, checkpoint):
            return f"Record {checkpoint.sequence} was replaced."
        return None


def _parse(sequence: int, body: bytes) -> AuditRecord:
    try:
        return AuditRecord.FromString(body)
    except DecodeError:
        raise CaissonError(
            Reason.INTERNAL,
            f"Audit record {sequence} is damaged. Run `caisson audit --verify`, and read on with "
            f"`--after {sequence}`.",
        ) from None
