"""Which sandboxes a worker that is being drained can give up."""

from collections.abc import Sequence

from caisson_lib.base.errors import CaissonError
from caisson_lib.model.labels import BUILD_LABEL
from caisson_lib.model.platforms import can_resume
from caisson_scheduler.model.placement import PlacementRequest, Worker, place
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State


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
                (placement,) = place(
                    list(alike.values()), PlacementRequest(sandbox.shape, healthy_only=True)
                )
            except CaissonError:
                continue
            alike[placement.worker.id] = placement.worker.holding(sandbox.shape)
        if sandbox.operation is None:
            chosen.append(sandbox)
    return chosen
