"""Empties a worker: each sandbox is suspended, and the reconciler resumes it elsewhere."""

from collections.abc import Sequence

from caisson_lib.base.errors import CaissonError
from caisson_lib.model.labels import BUILD_LABEL
from caisson_lib.model.platforms import can_resume
from caisson_scheduler.controllers.workers import no_such_worker
from caisson_scheduler.db import pools, workers
from caisson_scheduler.model.placement import Need, Worker, place
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Action, State
from caisson_scheduler.operations import calls
from caisson_scheduler.operations.begin import Call
from caisson_scheduler.operations.deps import Backends


async def set_draining(backends: Backends, name: str, draining: str) -> Worker:
    async with backends.database.transaction() as connection:
        await workers.lock_placement(connection)
        if not await workers.set_draining(connection, name, draining):
            raise no_such_worker(name)
        if draining:
            await pools.remove_on(connection, name)
        (worker,) = await workers.load(connection, [name])
    return worker


def move_off(worker: Worker) -> Call:
    reason = f"its worker, {worker.id}, was drained"
    return Call(Action.SUSPEND, reason=reason, detail=calls.suspend_for_stop)


def movable(worker: Worker, its: Sequence[Sandbox], known: Sequence[Worker]) -> list[Sandbox]:
    """One that runs goes only if it fits elsewhere, unless its worker is about to stop.

    A build cannot be moved, and is left to finish.
    """
    alike = {w.id: w for w in known if can_resume(worker.report.platform, w.report.platform)}
    chosen = []
    for sandbox in its:
        if sandbox.state not in (State.RUNNING, State.PAUSED) or BUILD_LABEL in sandbox.labels:
            continue
        if sandbox.state is State.RUNNING and worker.draining != "leave":
            try:
                (placement,) = place(list(alike.values()), Need(sandbox.size, healthy_only=True))
            except CaissonError:
                continue
            alike[placement.worker.id] = placement.worker.holding(sandbox.size)
        if sandbox.operation is None:
            chosen.append(sandbox)
    return chosen
