"""Reserves room on workers. Placement is serialised by a row lock, across all schedulers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from caisson_lib.database import Connection
from caisson_lib.errors import CaissonError, Reason
from caisson_scheduler.machines import Machines, warm_ref
from caisson_scheduler.placement import Placement, Worker, place
from caisson_scheduler.records import Sandbox
from caisson_scheduler.shapes import Size
from caisson_scheduler.store import RacedError, pools, workers


async def reserve(
    connection: Connection, size: Size, count: int = 1, template: str = "", prefer: str = ""
) -> list[Placement]:
    """Call it first in the transaction that puts the sandboxes on their workers."""
    if not await workers.lock_placement(connection):
        raise CaissonError(Reason.UNAVAILABLE, "Caisson is stopping. Try again after `caisson up`.")
    placements = place(await workers.load(connection), size, count, template, prefer)
    evicted = [warm.id for placement in placements for warm in placement.evicted]
    if evicted and len(await pools.remove(connection, evicted)) < len(evicted):
        raise RacedError  # One was claimed meanwhile, and still takes its room.
    return placements


async def clear(machines: Machines, placements: Sequence[Placement]) -> None:
    """Destroys the warm VMs that gave way. The reconciler gets any that this misses."""
    with suppress(CaissonError):
        for placement in placements:
            for warm in placement.evicted:
                await machines.destroy_unclaimed(placement.worker.report.address, warm_ref(warm.id))


def placed(sandbox: Sandbox, worker: Worker) -> Sandbox:
    report = worker.report
    return replace(sandbox, worker_id=worker.id, driver=report.driver, emulated=report.emulated)
