"""This scheduler's own connection to PostgreSQL: its proof of life, and its ear for changes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_scheduler.db import schedulers

log = logging.getLogger(__name__)

_PING_SECONDS = 5
# Notifications sent while the connection was down are gone, so no one waits for one for long.
_LOOK_AGAIN_SECONDS = 1


class Presence:
    """While the connection lasts, other schedulers leave this one's operations alone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._changed = asyncio.Event()
        self.number = 0
        self.established = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        """Take this before reading a record, and pass it to `wait` afterwards."""
        return self._changed

    async def wait(self, change: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_AGAIN_SECONDS):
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
            self.number = await schedulers.register(connection, self.number)
            await connection.add_listener(schedulers.CHANNEL, self._notified)
            self.established.set()
            while not closed.is_set():
                await schedulers.ping(connection)
                with suppress(TimeoutError):
                    await asyncio.wait_for(closed.wait(), _PING_SECONDS)


@asynccontextmanager
async def present(database: Database) -> AsyncIterator[Presence]:
    presence = Presence(database)
    async with Tasks() as tasks:
        tasks.every(0.5, presence.hold)
        await presence.established.wait()
        yield presence
