"""Writes the audit log. A change and its record are one transaction.

Every change to the vault's state moves the chain's head. So the head is both the lock that puts
all replicas' changes in order, and a version of the whole state.
"""

import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from caisson_lib.database import Connection, Database
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.caller import CALLER
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_vault.audit.checkpoint import Anchor
from caisson_vault.audit.metrics import ALTERATIONS, tally
from caisson_vault.db import audit as store
from caisson_vault.db import audit_gaps
from caisson_vault.model.hash_chain import Chain, Position
from caisson_vault.model.usage_limiter import Entries

log = logging.getLogger(__name__)

_MAX_DETAIL = 2000


@dataclass
class Change:
    connection: Connection
    records: list[AuditRecord] = field(default_factory=list)

    def record(self, action: str, scope: str, subject: str = "", detail: str = "") -> AuditRecord:
        caller = CALLER.get()
        record = AuditRecord(
            kind=AUDIT_KIND_ADMIN,
            outcome=AUDIT_OUTCOME_ALLOWED,
            scope=scope,
            key_id=caller.key_id if caller else "",
            action=action,
            subject=subject,
            reason=detail if len(detail) <= _MAX_DETAIL else detail[:_MAX_DETAIL] + "...",
            trace_id=current_trace_id(),
        )
        record.time.FromNanoseconds(time.time_ns())
        self.records.append(record)
        return record


class AuditLog:
    def __init__(self, database: Database, chain: Chain, anchor: Anchor) -> None:
        self.database = database
        self.chain = chain
        self.anchor = anchor

    @asynccontextmanager
    async def change(self) -> AsyncIterator[Change]:
        """A transaction that holds the head. Whatever it changes, it must record."""
        async with self.database.transaction() as connection:
            head = await self.lock(connection)
            change = Change(connection)
            yield change
            if not change.records:
                return
            head = await self.append(connection, head, change.records, Entries({}, {}))
        self.anchor.advance(head)
        tally(change.records)

    async def lock(self, connection: Connection) -> Position:
        """Locks the head until the transaction ends, and gives the position to go on from."""
        anchor = self.anchor.position
        head, seal = await store.lock_head(connection)
        newest = await store.newest(connection)
        if (
            self.chain.is_sealed("head", head, seal)
            and newest <= head.sequence
            and (head == anchor or await self.holds(connection, anchor))
        ):
            return head
        # Sealing a new head on top would hide the damage. A link that follows from nothing keeps
        # it in sight for good, and the vault goes on recording.
        ALTERATIONS.inc()
        log.error("the audit log was altered", extra={"sequence": head.sequence})
        return Position(max(head.sequence, newest, anchor.sequence), os.urandom(32))

    async def holds(self, connection: Connection, position: Position) -> bool:
        """Whether the log passes through a position, or did before its records were removed."""
        if await store.link_at(connection, position.sequence) == position.link:
            return True
        if gap := await audit_gaps.covering(connection, position.sequence):
            return self.chain.is_genuine(gap)
        start, seal = await store.end(connection, "start")
        return start.sequence >= position.sequence and self.chain.is_sealed("start", start, seal)

    async def append(
        self,
        connection: Connection,
        head: Position,
        records: Sequence[AuditRecord],
        entries: Entries,
    ) -> Position:
        """Writes records and entries under the lock, and gives the new head."""
        rows = self.chain.extend(head, records)
        new = Position(rows[-1].sequence, rows[-1].link)
        await store.append(connection, None, new, self.chain.seal("head", new), rows, entries)
        return new

    async def append_unless_moved(
        self, head: Position, records: Sequence[AuditRecord], entries: Entries
    ) -> Position | None:
        """Commits in one round trip. Writes nothing, and gives None, if the head is elsewhere."""
        rows = self.chain.extend(head, records)
        new = Position(rows[-1].sequence, rows[-1].link)
        async with self.database.connection() as connection:
            seal = self.chain.seal("head", new)
            return new if await store.append(connection, head, new, seal, rows, entries) else None
