"""Garbage collection: objects in the snapshot store that no record needs, and old history.

This decides which objects go. A worker deletes them, and collects the chunks that they leave.
"""

import asyncio
from dataclasses import dataclass

from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import (
    builds,
    events,
    idempotency,
    key_loans,
    objects,
    pools,
    recordings,
    sandboxes,
    snapshots,
)
from caisson_scheduler.model.placement import NoWorkerError
from caisson_scheduler.placement.worker_cache import WorkerCache

_BATCH = 1000
_LATE_WRITE_SECONDS = 60


@dataclass
class GarbageCollector:
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    clustered: bool

    async def collect(self) -> None:
        await self.database.query(snapshots.delete_ended)
        await self.database.query(recordings.drop_lapsed)
        while True:
            async with self.database.transaction() as connection:
                examined = await objects.mark_garbage(connection, _BATCH)
                ids = await objects.garbage(connection, _BATCH)
            if ids and not await self._remove(ids):
                return
            if examined < _BATCH and len(ids) < _BATCH:
                return

    async def _remove(self, ids: list[str]) -> bool:
        try:
            address = await self.database.query(self.worker_cache.any_address)
        except NoWorkerError:
            return False
        await failpoint("scheduler.gc.marked")
        await self.vmm.delete_objects(address, ids)
        await failpoint("scheduler.gc.removed")
        await self.database.query(objects.forget_garbage, ids)
        if self.clustered:
            self.tasks.spawn(self._remove_again(ids))
        return True

    async def _remove_again(self, ids: list[str]) -> None:
        """A bucket may carry out a write after its writer gave up, and so after the removal."""
        await asyncio.sleep(_LATE_WRITE_SECONDS)
        address = await self.database.query(self.worker_cache.any_address)
        await self.vmm.delete_objects(address, ids)


async def prune(database: Database, settings: SchedulerSettings) -> None:
    seconds = settings.history_days * 24 * 3600
    async with database.connection() as connection:
        await idempotency.prune(connection)
        await key_loans.prune(connection)
        await builds.prune(connection, seconds)
        await pools.prune(connection, settings.pool_idle_seconds)
        for prune_some in (events.prune, sandboxes.prune):
            while await prune_some(connection, seconds, _BATCH) == _BATCH:
                pass
