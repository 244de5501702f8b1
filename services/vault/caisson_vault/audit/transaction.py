"""A change to the vault's state and its audit record are one transaction, of one of two kinds.

Rare changes lock the chain's head, and append to it. Grants and uses of secrets are optimistic:
each commits in one statement if what it read still holds, and leaves its records pending.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from caisson_lib.database import Connection, Database
from caisson_lib.observability.tracing import current_trace_id
from caisson_lib.rpc.caller import CALLER
from caisson_proto.api.v1.audit_pb2 import AUDIT_KIND_ADMIN, AUDIT_OUTCOME_ALLOWED, AuditRecord
from caisson_vault.audit.log import AuditLog
from caisson_vault.db import audit, audit_pending
from caisson_vault.db.audit_pending import Change

T = TypeVar("T")

OPTIMISTIC_ATTEMPTS = 3
# If nothing could be chained for so long, no more is left pending, where no reader sees it.
MAX_PENDING_SECONDS = 60
_MAX_DETAIL = 2000


class ConflictError(Exception):
    """What an attempt read is out of date, and it has changed nothing."""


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


class Attempt(Transaction):
    """Reads, adds its records, and ends with at most one `commit`."""

    def __init__(self, connection: Connection, number: int, log: AuditLog | None) -> None:
        super().__init__(connection)
        self.is_first = number == 0
        # None if the attempt is inside a transaction that holds off all others.
        self._log = log

    async def commit(self, version: int, change: Change) -> None:
        """`version` must have been read no later than anything that the change depends on."""
        if not await (
            self._log.commit_pending(self.connection, version, change, self.records)
            if self._log
            else audit_pending.apply(self.connection, change)
        ):
            raise ConflictError


class AuditedDatabase:
    """Read with `connection` or `query`, and change with `transaction` or `optimistically`."""

    def __init__(self, database: Database, log: AuditLog) -> None:
        self.connection, self.query = database.connection, database.query
        self.log = log
        self._database = database
        self._flushing = asyncio.Lock()
        self._flushed_at = time.monotonic()

    @asynccontextmanager
    async def transaction(self, *, exclusive: bool = True) -> AsyncIterator[Transaction]:
        """Holds the head. Whatever it changes, it must record.

        An exclusive one also holds off grants and uses, and raises the version. It has to be if it
        changes what they are decided by: a secret that may be granted, or a limit.
        """
        async with self._database.transaction() as connection:
            head = await self.log.lock(connection)
            if exclusive:
                await audit.raise_version(connection)
            tx = Transaction(connection)
            yield tx
            appended = await self.log.append(connection, head, tx.records)
        self.log.committed(appended, tx.records)

    async def optimistically(self, work: Callable[[Attempt], Awaitable[T]]) -> T:
        """Repeats the work after a conflict. The last attempt is exclusive, so it meets none."""
        if time.monotonic() - self._flushed_at > MAX_PENDING_SECONDS:
            await self.flush()
        for number in range(OPTIMISTIC_ATTEMPTS):
            with suppress(ConflictError):
                async with self.connection() as connection:
                    return await work(Attempt(connection, number, self.log))
        async with self.transaction() as tx:
            attempt = Attempt(tx.connection, OPTIMISTIC_ATTEMPTS, None)
            tx.records = attempt.records
            return await work(attempt)

    async def flush(self) -> None:
        """Puts in the chain all that any replica had committed before the call."""
        async with self._flushing:
            unconfirmed = bool(self.log.checkpoint.pending)
            if unconfirmed or await self.query(audit_pending.any_waiting):
                async with self.transaction(exclusive=False):
                    pass
            self._flushed_at = time.monotonic()
