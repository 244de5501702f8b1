"""Replicas of the scheduler. Each holds a lock on its id, which `has_died` in the schema tests."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Connection, Database

log = logging.getLogger(__name__)

CHANNEL = "caisson_scheduler"
_PING_SECONDS = 5
# Notifications sent while the connection was down are gone, so no one waits for one for long.
_POLL_SECONDS = 1


class ReplicaSession:
    """A replica's own connection, on which it holds its lock and listens for changes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._changed = asyncio.Event()
        self.replica_id = 0
        self.established = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        """Take this before reading a record, and pass it to `wait` afterwards."""
        return self._changed

    async def wait(self, change: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await change.wait()

    def _notified(self, *_: object) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def hold(self) -> None:
        try:
            await self._hold()
        except CaissonError as error:
            log.warning("lost the database", extra={"error": error.message})

    async def _hold(self) -> None:
        async with self._database.session() as connection:
            closed = asyncio.Event()
            connection.add_termination_listener(lambda _: closed.set())
            if not self.replica_id:
                self.replica_id = await connection.fetchval("SELECT nextval('scheduler_numbers')")
            await connection.execute("SELECT pg_advisory_lock(1, $1)", self.replica_id)
            await connection.add_listener(CHANNEL, self._notified)
            self.established.set()
            while not closed.is_set():
                await connection.execute("SELECT")
                with suppress(TimeoutError):
                    await asyncio.wait_for(closed.wait(), _PING_SECONDS)


@asynccontextmanager
async def open_session(database: Database) -> AsyncIterator[ReplicaSession]:
    session = ReplicaSession(database)
    async with Tasks() as tasks:
        tasks.every(0.5, session.hold)
        await session.established.wait()
        yield session


async def live(connection: Connection) -> list[int]:
    rows = await connection.fetch(
        """SELECT objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND classid = 1 AND objsubid = 2 AND mode = 'ExclusiveLock'
            AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        ORDER BY 1"""
    )
    return [row[0] for row in rows]
