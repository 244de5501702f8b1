"""Reserves capacity on workers.

Each worker has a lock, which all schedulers share. A reading without it only suggests which workers
to lock. The decision is made on a reading of those, taken under their locks.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.clients.vmm import VmmClient, warm_ref
from caisson_scheduler.db import RacedError, objects, pools, workers
from caisson_scheduler.model.placement import Placement, place, shortlist
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.worker import PlacementRequest, Worker
from caisson_scheduler.placement.worker_cache import FEW, WorkerCache

_CHANCE = Random()
# Longer than the number of placements that are likely to be under way at once.
_SHORTLIST = 32
# After so many workers that were fuller than they seemed, all are read again.
_GUESSES = 3


async def reserve(
    connection: Connection, cache: WorkerCache, request: PlacementRequest, count: int = 1
) -> list[Placement]:
    """Call it once, and first, in the transaction that puts the sandboxes on their workers."""
    if cache.is_small:
        held = await _lock(connection, None)
        known = await cache.exact(connection)
        placements = place([worker for worker in known if worker.id in held], request, count)
    else:
        await workers.begin_locking(connection)
        placements = await _on_likely(connection, cache, request, count)
        while not placements:
            placements = await _on_best(connection, cache, request, count)
    evicted = [warm.id for placement in placements for warm in placement.evicted]
    if evicted and len(await pools.remove(connection, evicted)) < len(evicted):
        raise RacedError  # One was claimed meanwhile, and still takes its capacity.
    return placements


async def _on_likely(
    connection: Connection, cache: WorkerCache, request: PlacementRequest, count: int
) -> list[Placement]:
    """Goes by a recent reading, and passes over workers that others are placing on."""
    preferred = [request.prefer] if request.prefer else []
    for _ in range(_GUESSES):
        try:
            ranked = await cache.ranked(connection, request)
        except CaissonError:
            break
        if not ranked:
            break
        listed = [
            name for name in shortlist(ranked, request, _SHORTLIST, _CHANCE) if name in ranked
        ]
        # A moment's wait is better than a worker that must first prepare the template.
        likely = [name for name in listed if ranked[name][:-1] == ranked[listed[0]][:-1]]
        held = await _lock(connection, preferred, likely, min(count, FEW))
        if set(held).isdisjoint(likely):
            await workers.unlock(connection)
            held = await _lock(connection, [*preferred, _CHANCE.choice(likely)])
        # Given only workers that cannot run it, `place` would settle for one of them.
        few = [w for w in await workers.load(connection, held) if w.can_resume(request.platform)]
        with suppress(CaissonError):
            return place(few, replace(request, healthy_only=True), count)
        await workers.unlock(connection)
        for name in held:
            ranked.pop(name, None)
    return []


async def _on_best(
    connection: Connection, cache: WorkerCache, request: PlacementRequest, count: int
) -> list[Placement]:
    """Reads all workers, so that a refusal is true. None if others took the room meanwhile."""
    try:
        chosen = place(await cache.exact(connection), request, count)
    except CaissonError:
        await _lock(connection, [])  # That Caisson is stopping says more.
        raise
    held = await _lock(connection, [placement.worker.id for placement in chosen])
    few = await workers.load(connection, held)
    with suppress(CaissonError):
        return place(few, request, count)
    await workers.unlock(connection)
    return []


async def _lock(
    connection: Connection, ids: Sequence[str] | None, likely: Sequence[str] = (), most: int = 0
) -> list[str]:
    held = await workers.lock_some(connection, ids, likely, most)
    if held is None:
        raise CaissonError(Reason.UNAVAILABLE, "Caisson is stopping. Try again after `caisson up`.")
    return held


async def to_restore(
    connection: Connection, sandbox: Sandbox, object_id: str, cold: bool = False
) -> PlacementRequest:
    """For VMs that start from a stored object, or from one that the sandbox has yet to store."""
    platform = "" if cold else await objects.platform(connection, object_id, sandbox.worker_id)
    return PlacementRequest(
        sandbox.shape,
        "",
        object_id,
        platform,
        sandbox.last_worker_id,
        recordings=sandbox.uses_recordings,
    ).of(sandbox)


async def destroy_evicted(vmm: VmmClient, placements: Sequence[Placement]) -> None:
    """Call it after the commit. The reconciler gets any warm VM that this misses."""
    with suppress(CaissonError):
        for placement in placements:
            for warm in placement.evicted:
                await vmm.destroy_unowned(placement.worker.report.address, warm_ref(warm.id))


def placed(sandbox: Sandbox, worker: Worker) -> Sandbox:
    report = worker.report
    return replace(sandbox, worker_id=worker.id, driver=report.driver, emulated=report.emulated)
