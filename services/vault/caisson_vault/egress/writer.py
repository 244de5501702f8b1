"""Commits the gateways' records and uses of secrets, many to a transaction.

The usual case is one SQL statement: decide the uses with the limiter in memory, then write records
and meters on condition that the audit head has not moved. Since every change moves the head, a
write that succeeds was decided on the current state. If it has moved, lock it, read the state again
and decide again. That keeps limits exact however many replicas there are, and likewise keeps out
records that a gateway sends again.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Database
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.serve import unexpected
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_proto.vault.v1.gateway_pb2 import RecordEgressRequest, RecordEgressResponse
from caisson_vault.audit.log import AuditLog
from caisson_vault.db import spools
from caisson_vault.egress.usage_loader import load_usage
from caisson_vault.model.hash_chain import Position
from caisson_vault.model.usage_limiter import SpoolKey, UsageLimiter

MAX_BATCH = 4096
_MAX_WAITING_BATCHES = 1024
# A grant's own, and a header set.
_MAX_SECRETS = 128
_MAX_SANDBOXES = 10_000
_FIELD_LIMITS = {
    "sandbox_id": 128,
    "protocol": 16,
    "host": 255,
    "method": 64,
    "path": 1024,
    "rule": 512,
    "reason": 512,
}
# A record of this size cannot pass the limits on the fields that a guest can make long.
_PLAINLY_SMALL = 512
_YEAR_9999 = 253_370_764_800
_SPOOL_ID = re.compile(r"[0-9a-f]{32}")


class _Batch(NamedTuple):
    request: RecordEgressRequest
    sandbox_ids: set[str]
    spool: SpoolKey | None
    # The records' own, as committing overwrites them.
    numbers: list[int]
    answer: asyncio.Future[RecordEgressResponse]


class EgressWriter:
    def __init__(self, database: Database, log: AuditLog) -> None:
        self._database = database
        self._log = log
        self._waiting: deque[_Batch] = deque()
        self._arrived = asyncio.Event()
        self._limiter = UsageLimiter()
        # Where the limiter was true, if anywhere.
        self._head: Position | None = None

    async def record(self, request: RecordEgressRequest) -> RecordEgressResponse:
        if len(request.records) + len(request.uses) > MAX_BATCH:
            raise CaissonError(Reason.LIMIT_EXCEEDED, f"Send at most {MAX_BATCH} records a call.")
        if len(self._waiting) >= _MAX_WAITING_BATCHES:
            raise CaissonError(Reason.UNAVAILABLE, "The audit log is behind. Try again.")
        answer = asyncio.get_running_loop().create_future()
        batch = _Batch(request, _prepare(request), *_place_in_spool(request), answer)
        self._waiting.append(batch)
        self._arrived.set()
        response: RecordEgressResponse = await answer
        await failpoint("vault.after_record")
        return response

    async def forget_old_spools(self) -> None:
        await self._database.query(spools.forget_old)

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while batches := self._take():
                try:
                    responses = await self._commit(batches)
                except Exception as raised:
                    error = raised if isinstance(raised, CaissonError) else unexpected("record")
                    for batch in batches:
                        if not batch.answer.done():
                            batch.answer.set_exception(error)
                else:
                    for batch, response in zip(batches, responses, strict=True):
                        if not batch.answer.done():
                            batch.answer.set_result(response)

    def _take(self) -> list[_Batch]:
        batches, size = [], 0
        while self._waiting and size < MAX_BATCH:
            batch = self._waiting.popleft()
            if not batch.answer.done():
                batches.append(batch)
                size += len(batch.request.records) + len(batch.request.uses)
        return batches

    async def _commit(self, batches: list[_Batch]) -> list[RecordEgressResponse]:
        sandbox_ids = set().union(*(batch.sandbox_ids for batch in batches))
        spool_keys = {batch.spool for batch in batches if batch.spool}
        # The limiter runs ahead of the database from here on, so any failure must discard it.
        head, self._head = self._head, None
        await failpoint("vault.before_record")
        if (
            head
            and not self._limiter.unknown(sandbox_ids)
            and spool_keys <= self._limiter.delivered.keys()
        ):
            records, responses = self._decide(batches)
            changed = self._limiter.take_changed()
            # With nothing to write, nothing would show that the limiter is out of date.
            if records:
                async with self._database.connection() as connection:
                    new = await self._log.append_unless_moved(connection, head, records, changed)
                if new:
                    self._head = new
                    self._log.committed(new, records)
                    return responses
            head = None
        async with self._database.transaction() as connection:
            new = await self._log.lock(connection)
            if new != head or len(self._limiter.sandboxes) > _MAX_SANDBOXES:
                self._limiter = UsageLimiter()
            if unknown := self._limiter.unknown(sandbox_ids):
                await load_usage(connection, self._limiter, unknown)
            if unread := spool_keys - self._limiter.delivered.keys():
                self._limiter.delivered |= await spools.delivered(connection, unread)
            records, responses = self._decide(batches)
            if not records:
                return responses
            new = await self._log.append(connection, new, records, self._limiter.take_changed())
        self._head = new
        self._log.committed(new, records)
        return responses

    def _decide(
        self, batches: list[_Batch]
    ) -> tuple[list[AuditRecord], list[RecordEgressResponse]]:
        now = time.time()
        records: list[AuditRecord] = []
        responses = []
        for batch in batches:
            sent: Sequence[AuditRecord] = batch.request.records
            if batch.spool:
                sent = self._limiter.new_records(batch.spool, batch.numbers, sent)
            records += sent
            response = RecordEgressResponse()
            for index, use in enumerate(batch.request.uses):
                record, refusal = self._limiter.decide(use, now)
                if record is not None:
                    records.append(record)
                if refusal is not None:
                    refusal.index = index
                    response.refusals.append(refusal)
            responses.append(response)
        return records, responses


def _place_in_spool(request: RecordEgressRequest) -> tuple[SpoolKey | None, list[int]]:
    if not (request.spool_id and request.records):
        return None, []
    numbers = [record.sequence for record in request.records]
    rising = all(low < high for low, high in pairwise([0, *numbers, 2**63]))
    if not (rising and _SPOOL_ID.fullmatch(request.spool_id)) or "\0" in request.worker_id:
        raise CaissonError(Reason.INVALID_ARGUMENT, "A spool needs an id and rising numbers.")
    return (request.worker_id, request.spool_id), numbers


def _prepare(request: RecordEgressRequest) -> set[str]:
    """Stamps and bounds the records, and gives the sandboxes that use secrets."""
    worker_id, trace_id, now = request.worker_id, current_trace_id(), Timestamp()
    now.FromNanoseconds(time.time_ns())
    used = []
    for use in request.uses:
        record = use.record
        if not 0 < len(record.secrets) == len(use.revisions) <= _MAX_SECRETS:
            raise CaissonError(Reason.INVALID_ARGUMENT, "A use needs a revision for each secret.")
        used.append(record)
    for record in request.records:
        # Only the limiter can say that a secret was used.
        if record.outcome == AUDIT_OUTCOME_ALLOWED:
            del record.secrets[:]
    for record in (*request.records, *used):
        if record.kind == AUDIT_KIND_ADMIN or record.key_id or record.action or record.subject:
            raise CaissonError(Reason.PERMISSION_DENIED, "A gateway records traffic, not changes.")
        record.worker_id = worker_id
        if not 0 < record.time.seconds < _YEAR_9999:
            record.time.CopyFrom(now)
        if not record.trace_id:
            record.trace_id = trace_id
        if "?" in (path := record.path) or "#" in path:
            record.path = path.partition("?")[0].partition("#")[0]
        if record.ByteSize() > _PLAINLY_SMALL:
            for name, limit in _FIELD_LIMITS.items():
                setattr(record, name, getattr(record, name)[:limit])
        # PostgreSQL would refuse it, and with it the other workers' records.
        if "\0" in record.sandbox_id + record.scope:
            raise CaissonError(Reason.INVALID_ARGUMENT, "A sandbox id or scope holds a NUL.")
    return {record.sandbox_id for record in used}
