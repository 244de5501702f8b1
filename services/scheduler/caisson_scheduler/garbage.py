"""Removes what nothing needs: objects in the snapshot store, and old history."""

from caisson_lib.faults import fault_point
from caisson_scheduler.backends import Backends
from caisson_scheduler.store import builds, events, objects, pools, requests, sandboxes, workers

_BATCH = 1000


async def collect(backends: Backends) -> None:
    while True:
        async with backends.database.transaction() as connection:
            examined = await objects.condemn(connection, _BATCH)
            ids = await objects.garbage(connection, _BATCH)
        if ids and not await _remove(backends, ids):
            return
        if examined < _BATCH and len(ids) < _BATCH:
            return


async def _remove(backends: Backends, ids: list[str]) -> bool:
    """Workers share one store, so any of them can do it."""
    async with backends.database.connection() as connection:
        online = [worker for worker in await workers.load(connection) if worker.online]
    if not online:
        return False
    await fault_point("scheduler.collect.condemned")
    await backends.machines.delete_objects(online[0].report.address, ids)
    await fault_point("scheduler.collect.removed")
    async with backends.database.connection() as connection:
        await objects.forget_garbage(connection, ids)
    return True


async def prune(backends: Backends) -> None:
    seconds = backends.settings.history_days * 24 * 3600
    async with backends.database.connection() as connection:
        await requests.prune(connection)
        await builds.prune(connection, seconds)
        await pools.prune(connection, backends.settings.pool_idle_seconds)
        for prune_some in (events.prune, sandboxes.prune):
            while await prune_some(connection, seconds, _BATCH) == _BATCH:
                pass
