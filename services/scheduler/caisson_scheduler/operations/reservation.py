"""Reserves room on workers. Placement is serialised by a row lock, across all schedulers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.clients.vmm import Machines, warm_ref
from caisson_scheduler.db import RacedError, objects, pools, workers
from caisson_scheduler.model.placement import (
    Need,
    NoWorkerError,
    Placement,
    Worker,
    place,
    shortlist,
)
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Action, boots_own_disks, disks_gone
from caisson_scheduler.operations.worker_cache import FEW, FleetView

_CHANCE = Random()


async def reserve(
    connection: Connection, fleet: FleetView, need: Need, count: int = 1
) -> list[Placement]:
    """Call it first in the transaction that puts the sandboxes on their workers.

    Under the lock it reads only a few likely workers, so that the lock is held no longer in a
    large fleet than in a small one. Only a refusal takes a reading of them all.
    """
    likely: list[str] = []
    if not fleet.is_small:
        with suppress(CaissonError):
            likely = shortlist(await fleet.ranked(connection, need), need, FEW, _CHANCE)
    if not await workers.lock_placement(connection):
        raise CaissonError(Reason.UNAVAILABLE, "Caisson is stopping. Try again after `caisson up`.")
    placements: list[Placement] = []
    if likely:
        few = await workers.load(connection, likely)
        # Given only workers that cannot run it, `place` would settle for one of them.
        few = [worker for worker in few if worker.can_resume(need.platform)]
        with suppress(CaissonError):
            placements = place(few, replace(need, healthy_only=True), count)
    placements = placements or place(await fleet.exact(connection), need, count)
    evicted = [warm.id for placement in placements for warm in placement.evicted]
    if evicted and len(await pools.remove(connection, evicted)) < len(evicted):
        raise RacedError  # One was claimed meanwhile, and still takes its room.
    return placements


async def need_of(connection: Connection, sandbox: Sandbox) -> Need:
    """For an operation that starts VMs from a snapshot: the one that it names, or will take."""
    operation = sandbox.under_way
    if boots_own_disks(sandbox.state, operation.action):
        return await _need_of_lost(connection, sandbox)
    cold = operation.cold or operation.action is Action.COLD_RESUME
    platform = (
        "" if cold else await objects.platform(connection, operation.image_id, sandbox.worker_id)
    )
    return Need(sandbox.size, "", operation.image_id, platform, sandbox.last_worker_id)


async def _need_of_lost(connection: Connection, sandbox: Sandbox) -> Need:
    """Whether they are booted there or copied, its disks can only come from its own worker."""
    found = await workers.load(connection, [sandbox.worker_id or ""])
    if not found or found[0].lost:
        raise disks_gone(sandbox.id, worker_lost=True)
    if not found[0].online:
        raise NoWorkerError
    return Need(sandbox.size, prefer=found[0].id, holds_disks=True)


async def clear(machines: Machines, placements: Sequence[Placement]) -> None:
    """Destroys the warm VMs that gave way. The reconciler gets any that this misses."""
    with suppress(CaissonError):
        for placement in placements:
            for warm in placement.evicted:
                await machines.destroy_unclaimed(placement.worker.report.address, warm_ref(warm.id))


def placed(sandbox: Sandbox, worker: Worker) -> Sandbox:
    report = worker.report
    return replace(sandbox, worker_id=worker.id, driver=report.driver, emulated=report.emulated)
