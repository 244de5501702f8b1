"""Appends to the audit log, and notices if it was altered."""

import logging
import os

from caisson_lib.database import Connection
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault.audit.checkpoint import Checkpoint
from caisson_vault.audit.metrics import ALTERATIONS, count_records
from caisson_vault.db import audit, audit_gaps
from caisson_vault.model.hash_chain import HashChain, Position, end_of
from caisson_vault.model.usage_limiter import UsageUpdate

log = logging.getLogger(__name__)


class AuditLog:
    def __init__(self, chain: HashChain, checkpoint: Checkpoint) -> None:
        self.chain = chain
        self.checkpoint = checkpoint

    async def lock(self, connection: Connection) -> Position:
        """Locks the head until the transaction ends, and gives the position to go on from."""
        checkpoint = self.checkpoint.position
        head, seal = await audit.end(connection, "head", lock=True)
        newest = await audit.newest(connection)
        if (
            self.chain.is_sealed("head", head, seal)
            and newest <= head.sequence
            and (head == checkpoint or await self.holds(connection, checkpoint))
        ):
            return head
        # Sealing a new head on top would hide the damage. A link that follows from nothing keeps
        # it in sight for good, and the vault goes on recording.
        ALTERATIONS.inc()
        log.error("the audit log was altered", extra={"sequence": head.sequence})
        return Position(max(head.sequence, newest, checkpoint.sequence), os.urandom(32))

    async def holds(self, connection: Connection, position: Position) -> bool:
        """Whether the log passes through a position, or did before its records were removed."""
        if await audit.link_at(connection, position.sequence) == position.link:
            return True
        if gap := await audit_gaps.covering(connection, position.sequence):
            return self.chain.is_genuine(gap)
        start, seal = await audit.end(connection, "start")
        return start.sequence >= position.sequence and self.chain.is_sealed("start", start, seal)

    async def append(
        self, connection: Connection, head: Position, records: list[AuditRecord], usage: UsageUpdate
    ) -> Position:
        """Writes records and usage under the lock, and gives the new head."""
        rows = self.chain.extend(head, records)
        new = end_of(rows[-1])
        await audit.append(connection, None, new, self.chain.seal("head", new), rows, usage)
        return new

    async def append_unless_moved(
        self, connection: Connection, head: Position, records: list[AuditRecord], usage: UsageUpdate
    ) -> Position | None:
        """Commits in one round trip. Writes nothing, and gives None, if the head is elsewhere."""
        rows = self.chain.extend(head, records)
        new = end_of(rows[-1])
        seal = self.chain.seal("head", new)
        return new if await audit.append(connection, head, new, seal, rows, usage) else None

    def committed(self, head: Position, records: list[AuditRecord]) -> None:
        self.checkpoint.advance(head)
        count_records(records)
