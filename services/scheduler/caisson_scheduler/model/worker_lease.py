"""Decides whether a heartbeat renews a worker's lease, and when a silent worker is lost.

First its lease is revoked: no scheduler renews it for the worker's present incarnation. Another
worker then writes a fence in the store, so that the store does not renew it either. One lease later
the worker is lost, and its sandboxes may run elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.model.worker import Worker

# For the worker to notice that its lease has lapsed, and for clocks that run at different speeds.
_MARGIN_SECONDS = 2
_MARGIN_SHARE = 0.05


@dataclass(frozen=True)
class LeaseState:
    # Its certificate's. It rises each time that a host joins under the worker's name.
    generation: int
    incarnation: int
    lease_revoked: bool
    lost: bool
    removed: bool


def was_removed(name: str) -> CaissonError:
    return CaissonError(
        Reason.PERMISSION_DENIED,
        f"Worker {name} was removed from the cluster. It needs a new join token.",
    )


def check_heartbeat(held: LeaseState | None, name: str, generation: int, incarnation: int) -> int:
    """Zero if the heartbeat is accepted, and otherwise the worker's next incarnation."""
    if held is None:
        return 0
    if generation < held.generation or (generation == held.generation and held.removed):
        raise was_removed(name)
    if generation > held.generation:
        # A single host's record becomes a worker's at once. Its VMs ended with `caisson down`.
        if not held.incarnation:
            return 0
        if not held.lost:
            raise CaissonError(
                Reason.UNAVAILABLE, f"The last host named {name} has yet to be declared lost."
            )
    # Also with a new certificate: the same host may have joined again, with its VMs frozen.
    if incarnation < held.incarnation or (incarnation == held.incarnation and held.lease_revoked):
        return held.incarnation + 1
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
        if worker.report.incarnation
        and not (worker.lease_revoked or worker.online)
        and worker.silent_seconds >= settings.worker_lost_seconds
    ]


def may_go_unfenced(worker: Worker, known: Sequence[Worker], settings: SchedulerSettings) -> bool:
    """A forced removal needs no fence, but only if no other worker could write one soon."""
    return worker.removed and all(
        other.removed or other.silent_seconds >= settings.worker_lost_seconds for other in known
    )


def seconds_to_lapse(settings: SchedulerSettings) -> float:
    return settings.worker_timeout_seconds * (1 + _MARGIN_SHARE) + _MARGIN_SECONDS
