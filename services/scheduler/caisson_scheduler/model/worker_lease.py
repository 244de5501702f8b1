"""Decides what a heartbeat earns, and when a silent worker is given up.

A worker is first condemned: no scheduler renews the lease of its present life. Another worker then
writes a fence in the store, so that the store does not either. One lease later it is lost, and its
sandboxes may run elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.model.placement import Worker

# For the worker to notice that its lease has lapsed, and for clocks that run at different speeds.
_MARGIN_SECONDS = 2
_MARGIN_SHARE = 0.05


@dataclass(frozen=True)
class Standing:
    generation: int
    life: int
    condemned: bool
    lost: bool
    removed: bool


def was_removed(name: str) -> CaissonError:
    return CaissonError(
        Reason.PERMISSION_DENIED,
        f"Worker {name} was removed from the cluster. It needs a new join token.",
    )


def judge(held: Standing | None, name: str, generation: int, life: int) -> int:
    """Zero if the heartbeat is accepted, and otherwise the life that the worker must begin."""
    if held is None:
        return 0
    if generation < held.generation or (generation == held.generation and held.removed):
        raise was_removed(name)
    if generation > held.generation:
        # A single machine's record becomes a worker's at once. Its VMs ended with `caisson down`.
        if not held.life:
            return 0
        if not held.lost:
            raise CaissonError(
                Reason.UNAVAILABLE, f"The last machine named {name} has yet to be given up."
            )
    # Also with a new certificate: the same machine may have joined again, with its VMs frozen.
    if life < held.life or (life == held.life and held.condemned):
        return held.life + 1
    return 0


def witnesses(known: Sequence[Worker], settings: SchedulerSettings) -> list[Worker]:
    """Workers whose heartbeats show that another's silence is not the control plane's fault."""
    return [
        worker
        for worker in known
        if worker.responsive and worker.online_seconds >= settings.worker_timeout_seconds
    ]


def overdue(known: Sequence[Worker], settings: SchedulerSettings) -> list[Worker]:
    if not witnesses(known, settings):
        return []
    return [
        worker
        for worker in known
        if worker.report.life
        and not (worker.condemned or worker.online)
        and worker.silent_seconds >= settings.worker_lost_seconds
    ]


def may_go_unfenced(worker: Worker, known: Sequence[Worker], settings: SchedulerSettings) -> bool:
    """An operator's word that it is off will do, but only if no other is likely to answer soon."""
    return worker.removed and all(
        other.removed or other.silent_seconds >= settings.worker_lost_seconds for other in known
    )


def seconds_to_lapse(settings: SchedulerSettings) -> float:
    return settings.worker_timeout_seconds * (1 + _MARGIN_SHARE) + _MARGIN_SECONDS
