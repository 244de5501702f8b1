"""Removes the oldest audit records, and moves the chain's sealed start past them."""

import time

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit_log import AuditLog
from caisson_vault.chain import Position
from caisson_vault.store import audit as store

# Every use of a secret waits while a batch holds the head.
_BATCH = 2000


async def expire_records(log: AuditLog, days: float) -> None:
    cutoff = time.time() - days * 86400
    while await _expire_batch(log, cutoff) == _BATCH:
        pass


async def _expire_batch(log: AuditLog, cutoff: float) -> int:
    async with log.change() as change:
        start, seal = await store.end(change.connection, "start")
        position = start
        for row in await store.rows(change.connection, start.sequence, _BATCH):
            # Expiry must not carry off the evidence of an edit.
            if not log.chain.is_sealed("start", start, seal) or log.chain.fault(position, row):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    "Old audit records are kept, as the log was altered. "
                    "Run `caisson audit --verify`.",
                )
            if AuditRecord.FromString(row.body).time.ToNanoseconds() / 1e9 >= cutoff:
                break
            position = Position(row.sequence, row.link)
        if position != start:
            await store.cut_start(change.connection, position, log.chain.seal("start", position))
            change.record("audit.expire", "", detail=f"records up to {position.sequence}")
        return position.sequence - start.sequence
