"""A change to the vault's state and its audit record are one transaction.

Every change moves the chain's head. So the head is both the lock that puts all replicas' changes in
order, and a version of the whole state.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from caisson_lib.database import Connection, Database
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.caller import CALLER
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_vault.audit.log import AuditLog
from caisson_vault.model.usage_limiter import UsageUpdate

_MAX_DETAIL = 2000


@dataclass
class Transaction:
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


class AuditedDatabase:
    """Read through `connection` or `query`, and change through `transaction`."""

    def __init__(self, database: Database, log: AuditLog) -> None:
        self.connection, self.query = database.connection, database.query
        self.log = log
        self._database = database

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        """Holds the head. Whatever it changes, it must record."""
        async with self._database.transaction() as connection:
            head = await self.log.lock(connection)
            tx = Transaction(connection)
            yield tx
            if not tx.records:
                return
            head = await self.log.append(connection, head, tx.records, UsageUpdate({}, {}))
        self.log.committed(head, tx.records)
