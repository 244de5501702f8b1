"""Replicas of the scheduler. Each holds a lock on its id, which `has_died` in the schema tests."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Connection, Database
from caisson_lib.model.scopes import tenant_of
from caisson_scheduler.db import events, quotas

log = logging.getLogger(__name__)

CHANNEL = "caisson_scheduler"
_EVERYTHING = "/"
_PING_SECONDS = 5
# Notifications sent while the connection was down are gone, so no one waits for one for long.
_POLL_SECONDS = 1
# Under load, events gather for this long and are published together.
_BATCH_SECONDS = 0.04
# For events that no operation of this replica's recorded, and for charges.
_ROUND_SECONDS = 0.5


def scope_topic(scope: str) -> str:
    """Stands for all sandboxes of a scope's tenant. The root's stands for every sandbox."""
    return f"/{tenant_of(scope)}"


class ReplicaSession:
    """A replica's own connection, on which it holds its lock and listens for changes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes = WeakValueDictionary[str, asyncio.Event]()
        self._listeners: dict[str, Callable[[], None]] = {}
        self._interrupted = asyncio.Event()
        self._recorded = asyncio.Event()
        self.replica_id = 0
        self.established = asyncio.Event()

    def next_change(self, topic: str = _EVERYTHING) -> asyncio.Event:
        """Of a sandbox's id or a `scope_topic`. Take it before reading, and `wait` afterwards."""
        return self._changes.setdefault(topic, asyncio.Event())

    async def wait(self, change: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await change.wait()

    def listen(self, channel: str, callback: Callable[[], None]) -> None:
        """To a further channel, from a moment after this call. A notification may be lost."""
        self._listeners[channel] = callback
        self._interrupted.set()

    def publish_soon(self) -> None:
        """Call it after a commit that may have recorded an event."""
        self._recorded.set()

    async def publish(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROUND_SECONDS):
                await self._recorded.wait()
        self._recorded.clear()
        with suppress(CaissonError):  # `hold` reports an outage.
            await self._database.query(events.publish)

    async def post_charges(self) -> None:
        with suppress(CaissonError):
            await self._database.query(quotas.post_charges)

    def _notified(self, _connection: object, _pid: int, channel: str, topics: object) -> None:
        if channel != CHANNEL:
            self._listeners[channel]()
            return
        for topic in (_EVERYTHING, *(str(topics).split() or self._changes)):
            if change := self._changes.pop(topic, None):
                change.set()

    async def hold(self) -> None:
        try:
            await self._hold()
        except CaissonError as error:
            log.warning("lost the database", extra={"error": error.message})

    async def _hold(self) -> None:
        async with self._database.session() as connection:
            connection.add_termination_listener(lambda _: self._interrupted.set())
            if not self.replica_id:
                self.replica_id = await connection.fetchval("SELECT nextval('scheduler_numbers')")
            await connection.execute("SELECT pg_advisory_lock(1, $1)", self.replica_id)
            while not connection.is_closed():
                self._interrupted.clear()
                # One that it has already costs nothing.
                for channel in (CHANNEL, *self._listeners):
                    await connection.add_listener(channel, self._notified)
                self.established.set()
                await connection.execute("SELECT")
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._interrupted.wait()


@asynccontextmanager
async def open_session(database: Database) -> AsyncIterator[ReplicaSession]:
    session = ReplicaSession(database)
    async with Tasks() as tasks:
        tasks.every(0.5, session.hold)
        await session.established.wait()
        tasks.every(_BATCH_SECONDS, session.publish)
        tasks.every(_ROUND_SECONDS, session.post_charges)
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
