"""Appends to the audit log, and notices if it was altered."""

import logging
import os
import time
from collections.abc import Mapping
from typing import NamedTuple
from uuid import UUID, uuid4

from caisson_lib.database import Connection
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_FAILED, AuditRecord
from caisson_vault.audit.checkpoint import Checkpoint
from caisson_vault.audit.metrics import ALTERATIONS, count_records
from caisson_vault.db import audit, audit_gaps, audit_pending
from caisson_vault.db.audit_pending import Change
from caisson_vault.model.hash_chain import ORIGIN, HashChain, Position, end_of
from caisson_vault.model.pending_batches import is_genuine, open_batches, seal_batch, seal_progress

log = logging.getLogger(__name__)


class Appended(NamedTuple):
    """What the checkpoint may rely on, once the transaction has committed."""

    position: Position
    batches: dict[UUID, int]


class AuditLog:
    def __init__(self, chain: HashChain, checkpoint: Checkpoint) -> None:
        self.chain = chain
        self.checkpoint = checkpoint
        # With the number of the last batch of each.
        self._idle_writers: list[tuple[UUID, int]] = []

    async def commit_pending(
        self, connection: Connection, version: int, change: Change, records: list[AuditRecord]
    ) -> bool:
        """Commits a change with its records, unless it or the version is out of date."""
        writer, number = self._idle_writers.pop() if self._idle_writers else (uuid4(), 0)
        batch = seal_batch(self.chain, writer, number + 1, records)
        # If this raises, the batch may or may not be there, so the writer is never used again.
        committed = await audit_pending.commit(connection, version, change, batch)
        if committed and records:
            number = self.checkpoint.pending[writer] = batch.number
            count_records(records)
        self._idle_writers.append((writer, number))
        return committed

    async def lock(self, connection: Connection) -> Position:
        """Locks the head until the transaction ends, and gives the position to go on from."""
        checkpoint = self.checkpoint.position
        head, seal, newest = await audit.lock_head(connection)
        if (
            self.chain.is_sealed("head", head, seal)
            and newest <= head.sequence
            and (head == checkpoint or await self.holds(connection, checkpoint))
        ):
            return head
        return _break_after(max(head.sequence, newest, checkpoint.sequence))

    async def holds(self, connection: Connection, position: Position) -> bool:
        """Whether the log passes through a position, or did before its records were removed."""
        if await audit.link_at(connection, position.sequence) == position.link:
            return True
        if gap := await audit_gaps.covering(connection, position.sequence):
            return self.chain.is_genuine(gap)
        start, seal = await audit.end(connection, "start")
        return start.sequence >= position.sequence and self.chain.is_sealed("start", start, seal)

    async def append(
        self, connection: Connection, head: Position, records: list[AuditRecord]
    ) -> Appended:
        """Under the lock, chains all that is pending and then the records."""
        own, reached, more = dict(self.checkpoint.pending), ORIGIN, True
        while more:
            batches, more = await audit_pending.take_oldest(connection)
            due = {} if more else own
            writers = {*due, *(batch.writer for batch in batches)}
            stored = await audit_pending.progress(connection, writers) if writers else []
            stored = [each for each in stored if is_genuine(self.chain, each)]
            chained = {each.writer: each.number for each in stored}
            new, numbers, intact = open_batches(self.chain, batches, chained, due)
            # Another replica may have chained this one's batches, and the log been cut since.
            for position in {each.position for each in stored if each.writer in due}:
                intact &= position == head or await self.holds(connection, position)
                reached = max(reached, position)
            if not intact:
                head = _break_after(max(head, reached).sequence)
                new.insert(0, _alteration())
            if new := new if more else new + records:
                head = reached = await self._extend(connection, head, new, numbers)
        return Appended(reached, own)

    async def _extend(
        self,
        connection: Connection,
        head: Position,
        records: list[AuditRecord],
        numbers: Mapping[UUID, int],
    ) -> Position:
        rows = self.chain.extend(head, records)
        head = end_of(rows[-1])
        progress = [seal_progress(self.chain, *each, head) for each in numbers.items()]
        await audit.append(connection, head, self.chain.seal("head", head), rows, progress)
        return head

    def committed(self, appended: Appended, records: list[AuditRecord]) -> None:
        self.checkpoint.advance(*appended)
        count_records(records)


def _break_after(sequence: int) -> Position:
    """Sealing a new head on top of damage would hide it.

    A link that follows from nothing keeps it in sight for good, and the vault goes on recording.
    """
    ALTERATIONS.inc()
    log.error("the audit log was altered", extra={"sequence": sequence})
    return Position(sequence, os.urandom(32))


def _alteration() -> AuditRecord:
    record = AuditRecord(
        kind=AUDIT_KIND_ADMIN,
        outcome=AUDIT_OUTCOME_FAILED,
        action="audit.altered",
        reason="Records were changed, added or removed while they waited to join the chain.",
    )
    record.time.FromNanoseconds(time.time_ns())
    return record
