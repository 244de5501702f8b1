"""Commits the gateways' records and uses of secrets, many to a transaction.

The usual case is one SQL statement: decide the uses with the limiter in memory, then write the
records and add to the meters, on condition that no secret, limit or grant involved has changed and
that every meter has room. Otherwise read those again, and decide again. That keeps limits exact
however many replicas there are, and likewise keeps out records that a gateway sends again.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.serve import unexpected
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_proto.vault.v1.gateway_pb2 import (
    REFUSAL_KIND_STALE,
    RecordEgressRequest,
    RecordEgressResponse,
)
from caisson_vault.audit.transaction import Attempt, AuditedDatabase, ConflictError
from caisson_vault.db import usage
from caisson_vault.egress.usage_loader import add_grants, load_counts
from caisson_vault.model.pending_batches import require_storable
from caisson_vault.model.usage_limiter import NO_VERSION, SpoolKey, UsageLimiter

MAX_BATCH = 4096
_MAX_WAITING_BATCHES = 1024
# A grant's own, and a header set.
_MAX_SECRETS = 128
# Of sandboxes and spools.
_MAX_REMEMBERED = 10_000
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
    # Of those that the limiter did not know when the batch came.
    new_grants: usage.LoadedGrants | None
    spool: SpoolKey | None
    # The records' own, as chaining overwrites them.
    numbers: list[int]
    answer: asyncio.Future[RecordEgressResponse]


class EgressWriter:
    def __init__(self, db: AuditedDatabase) -> None:
        self._db = db
        self._waiting: deque[_Batch] = deque()
        self._arrived = asyncio.Event()
        self._limiter = UsageLimiter()

    async def record(self, request: RecordEgressRequest) -> RecordEgressResponse:
        if len(request.records) + len(request.uses) > MAX_BATCH:
            raise CaissonError(Reason.LIMIT_EXCEEDED, f"Send at most {MAX_BATCH} records a call.")
        if len(self._waiting) >= _MAX_WAITING_BATCHES:
            raise CaissonError(Reason.UNAVAILABLE, "The audit log is behind. Try again.")
        sandbox_ids, (spool, numbers) = _prepare(request), _place_in_spool(request)
        # Here, so that no other batch waits for what a new sandbox's first use has to read.
        unknown = self._limiter.unknown(sandbox_ids)
        new_grants = await self._db.query(usage.grants, unknown) if unknown else None
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Batch(request, sandbox_ids, new_grants, spool, numbers, answer))
        self._arrived.set()
        response: RecordEgressResponse = await answer
        await failpoint("vault.after_record")
        return response

    async def forget_old_spools(self) -> None:
        await self._db.query(usage.forget_old_spools)

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while batches := self._take():
                try:
                    await failpoint("vault.before_record")
                    responses = await self._db.optimistically(partial(self._commit, batches))
                except Exception as raised:
                    # It may have counted what the database has not.
                    self._limiter.reset()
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

    async def _commit(self, batches: list[_Batch], attempt: Attempt) -> list[RecordEgressResponse]:
        await self._load(batches, attempt)
        now = time.time()
        records, responses = self._decide(batches, now)
        changed = self._limiter.take_changed()
        stale = any(r.kind == REFUSAL_KIND_STALE for each in responses for r in each.refusals)
        try:
            # The version does not show a header set that was stored again.
            if attempt.is_first and stale:
                raise ConflictError
            attempt.records += records
            await attempt.commit(self._limiter.version, usage.count(changed, now))
        except ConflictError:
            self._limiter.forget(changed)
            raise
        return responses

    async def _load(self, batches: list[_Batch], attempt: Attempt) -> None:
        """A first attempt goes by what is in memory, if that is enough."""
        limiter, connection = self._limiter, attempt.connection
        sandbox_ids = set().union(*(batch.sandbox_ids for batch in batches))
        if len(limiter.sandboxes) + len(limiter.delivered) > _MAX_REMEMBERED:
            limiter.reset()
        if attempt.is_first:
            for batch in batches:
                if batch.new_grants:
                    add_grants(limiter, batch.new_grants)
            if limiter.version != NO_VERSION and not limiter.unknown(sandbox_ids):
                return
        add_grants(limiter, await usage.grants(connection, sandbox_ids))
        spools = {batch.spool for batch in batches if batch.spool}
        await load_counts(connection, limiter, sandbox_ids, spools)

    def _decide(
        self, batches: list[_Batch], now: float
    ) -> tuple[list[AuditRecord], list[RecordEgressResponse]]:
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
        require_storable(record)
    return {record.sandbox_id for record in used}
