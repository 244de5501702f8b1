"""Removes the oldest audit records, and moves the chain's sealed start past them."""

import time

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit.log import AuditLog
from caisson_vault.db import audit as store
from caisson_vault.model.hash_chain import Row, end_of

# Every use of a secret waits while a batch holds the head.
_BATCH = 2000


async def expire_records(log: AuditLog, days: float) -> None:
    cutoff = time.time() - days * 86400
    while await _expire_batch(log, cutoff):
        pass


async def _expire_batch(log: AuditLog, cutoff: float) -> bool:
    """Whether there may be more."""
    async with log.change() as change:
        start, seal = await store.end(change.connection, "start")
        position = start
        steps = await store.steps(change.connection, start.sequence, _BATCH)
        for row in steps:
            # Expiry must not carry off the evidence of an edit.
            if not log.chain.is_sealed("start", start, seal) or log.chain.fault(position, row):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    "Old audit records are kept, as the log was altered. "
                    "Run `caisson audit --verify`.",
                )
            if isinstance(row, Row) and AuditRecord.FromString(row.body).time.seconds >= cutoff:
                break
            position = end_of(row)
        if position != start:
            await store.cut_start(change.connection, position, log.chain.seal("start", position))
            change.record("audit.expire", "", detail=f"records up to {position.sequence}")
        return len(steps) >= _BATCH and position == end_of(steps[-1])
