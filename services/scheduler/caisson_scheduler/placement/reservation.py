"""Reserves capacity on workers. Placement is serialised by a row lock, across all schedulers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.clients.vmm import VmmClient, warm_ref
from caisson_scheduler.db import RacedError, objects, pools, workers
from caisson_scheduler.model.placement import Placement, PlacementRequest, Worker, place, shortlist
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.placement.worker_cache import FEW, WorkerCache

_CHANCE = Random()


async def reserve(
    connection: Connection, cache: WorkerCache, request: PlacementRequest, count: int = 1
) -> list[Placement]:
    """Call it first in the transaction that puts the sandboxes on their workers.

    Under the lock it reads only a few likely workers, so that the lock is held no longer in a
    large fleet than in a small one. Only a refusal takes a reading of them all.
    """
    likely: list[str] = []
    if not cache.is_small:
        with suppress(CaissonError):
            likely = shortlist(await cache.ranked(connection, request), request, FEW, _CHANCE)
    if not await workers.lock_placement(connection):
        raise CaissonError(Reason.UNAVAILABLE, "Caisson is stopping. Try again after `caisson up`.")
    placements: list[Placement] = []
    if likely:
        few = await workers.load(connection, likely)
        # Given only workers that cannot run it, `place` would settle for one of them.
        few = [worker for worker in few if worker.can_resume(request.platform)]
        with suppress(CaissonError):
            placements = place(few, replace(request, healthy_only=True), count)
    placements = placements or place(await cache.exact(connection), request, count)
    evicted = [warm.id for placement in placements for warm in placement.evicted]
    if evicted and len(await pools.remove(connection, evicted)) < len(evicted):
        raise RacedError  # One was claimed meanwhile, and still takes its capacity.
    return placements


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
    )


async def destroy_evicted(vmm: VmmClient, placements: Sequence[Placement]) -> None:
    """Call it after the commit. The reconciler gets any warm VM that this misses."""
    with suppress(CaissonError):
        for placement in placements:
            for warm in placement.evicted:
                await vmm.destroy_unowned(placement.worker.report.address, warm_ref(warm.id))


def placed(sandbox: Sandbox, worker: Worker) -> Sandbox:
    report = worker.report
    return replace(sandbox, worker_id=worker.id, driver=report.driver, emulated=report.emulated)
