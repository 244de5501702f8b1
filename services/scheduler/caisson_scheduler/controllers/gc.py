"""Garbage collection: objects in the snapshot store that no record needs, and old history.

This decides which objects go. A worker deletes them, and collects the chunks that they leave.
"""

import asyncio

from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import builds, events, idempotency, objects, pools, sandboxes, snapshots
from caisson_scheduler.engine.backends import Backends
from caisson_scheduler.model.placement import NoWorkerError

_BATCH = 1000
_LATE_WRITE_SECONDS = 60


async def collect(backends: Backends) -> None:
    await backends.query(snapshots.delete_ended)
    while True:
        async with backends.database.transaction() as connection:
            examined = await objects.mark_garbage(connection, _BATCH)
            ids = await objects.garbage(connection, _BATCH)
        if ids and not await _remove(backends, ids):
            return
        if examined < _BATCH and len(ids) < _BATCH:
            return


async def _remove(backends: Backends, ids: list[str]) -> bool:
    try:
        address = await backends.query(backends.worker_cache.any_address)
    except NoWorkerError:
        return False
    await failpoint("scheduler.gc.marked")
    await backends.vmm.delete_objects(address, ids)
    await failpoint("scheduler.gc.removed")
    await backends.query(objects.forget_garbage, ids)
    if backends.cluster.enabled:
        backends.tasks.spawn(_remove_again(backends, ids))
    return True


async def _remove_again(backends: Backends, ids: list[str]) -> None:
    """A bucket may carry out a write after its writer gave up on it, and so after the removal."""
    await asyncio.sleep(_LATE_WRITE_SECONDS)
    address = await backends.query(backends.worker_cache.any_address)
    await backends.vmm.delete_objects(address, ids)


async def prune(backends: Backends) -> None:
    seconds = backends.settings.history_days * 24 * 3600
    async with backends.database.connection() as connection:
        await idempotency.prune(connection)
        await builds.prune(connection, seconds)
        await pools.prune(connection, backends.settings.pool_idle_seconds)
        for prune_some in (events.prune, sandboxes.prune):
            while await prune_some(connection, seconds, _BATCH) == _BATCH:
                pass
