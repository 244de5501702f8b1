"""Removes the oldest audit records, and moves the chain's sealed start past them."""

import time

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.db import audit
from caisson_vault.model.hash_chain import Row, end_of

# Changes and readers wait while a batch holds the head.
_BATCH = 2000


async def expire_records(db: AuditedDatabase, days: float) -> None:
    cutoff = time.time() - days * 86400
    while await _expire_batch(db, cutoff):
        pass


async def _expire_batch(db: AuditedDatabase, cutoff: float) -> bool:
    """Whether there may be more."""
    async with db.transaction(exclusive=False) as tx:
        start, seal = await audit.end(tx.connection, "start")
        chain, position = db.log.chain, start
        entries = await audit.entries(tx.connection, start.sequence, _BATCH)
        for row in entries:
            # Expiry must not carry off the evidence of an edit.
            if not chain.is_sealed("start", start, seal) or chain.problem(position, row):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    "Old audit records are kept, as the log was altered. "
                    "Run `caisson audit --verify`.",
                )
            if isinstance(row, Row) and AuditRecord.FromString(row.body).time.seconds >= cutoff:
                break
            position = end_of(row)
        if position != start:
            await audit.cut_start(tx.connection, position, chain.seal("start", position))
            tx.record("audit.expire", "", detail=f"records up to {position.sequence}")
        return len(entries) >= _BATCH and position == end_of(entries[-1])
