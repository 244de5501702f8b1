"""Chooses workers for sandboxes. Warm VMs use only the room that sandboxes leave, and give way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from caisson_lib.errors import CaissonError, Reason
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.builds.naming import BUILT
from caisson_scheduler.shapes import Size


@dataclass(frozen=True)
class Warm:
    id: str
    template: str
    size: Size
    ready: bool


@dataclass(frozen=True)
class Worker:
    report: HeartbeatRequest
    online: bool
    heartbeat_time: datetime
    # Of sandboxes alone, without warm VMs.
    used_memory_mib: int
    sandboxes: int
    warm: tuple[Warm, ...]

    @property
    def id(self) -> str:
        return self.report.worker_id

    @property
    def free_memory_mib(self) -> int:
        return self.report.capacity.memory_mib - self.used_memory_mib

    def offers(self, template: str) -> bool:
        return any(offer.name == template for offer in self.report.templates)

    def has_prepared(self, template: str, size: Size) -> bool:
        return any(
            offer.name == template and size.to_proto() in offer.prepared_shapes
            for offer in (*self.report.templates, *self.report.built_templates)
        )

    def could_hold(self, size: Size) -> bool:
        most = self.report.capacity
        return (
            size.cpus <= most.cpus
            and size.memory_mib <= most.memory_mib
            and size.disk_mib <= most.disk_mib
        )

    def has_room(self, size: Size, beside: Sequence[Warm] = ()) -> bool:
        memory = size.memory_mib + sum(warm.size.memory_mib for warm in beside)
        return (
            self.could_hold(size)
            and memory <= self.free_memory_mib
            and self.sandboxes + len(beside) < self.report.capacity.sandboxes
        )


@dataclass(frozen=True)
class Placement:
    worker: Worker
    evicted: tuple[Warm, ...]


class NoWorkerError(CaissonError):
    def __init__(self) -> None:
        super().__init__(
            Reason.UNAVAILABLE,
            "No worker that could do this is online. Try again; if it lasts, run `caisson doctor`.",
        )


def candidates(workers: Sequence[Worker], size: Size, template: str = "") -> list[Worker]:
    """The online workers that could run such a sandbox if they were empty."""
    if not workers:
        raise NoWorkerError
    anywhere = not template or template.startswith(BUILT)
    offering = [worker for worker in workers if anywhere or worker.offers(template)]
    if not offering:
        raise unknown_template(workers, template)
    able = [worker for worker in offering if worker.could_hold(size)]
    if not able:
        most = max((w.report.capacity for w in offering), key=lambda limit: limit.memory_mib)
        raise CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"No worker can hold a sandbox of {size}. "
            f"The largest allows {Size(most.cpus, most.memory_mib, most.disk_mib)}.",
        )
    if online := [worker for worker in able if worker.online]:
        return online
    raise NoWorkerError


def unknown_template(workers: Sequence[Worker], name: str) -> CaissonError:
    names = sorted({offer.name for worker in workers for offer in worker.report.templates})
    return CaissonError(
        Reason.TEMPLATE_NOT_FOUND,
        f"There is no template or snapshot {name!r}. The built-in templates are: "
        f"{', '.join(names)}. `caisson template ls` shows the others.",
    )


def place(
    workers: Sequence[Worker], size: Size, count: int = 1, template: str = "", prefer: str = ""
) -> list[Placement]:
    """Places `count` sandboxes, or none. `prefer` is the worker that has their state at hand."""
    pending = {worker.id: worker for worker in candidates(workers, size, template)}
    placements: list[Placement] = []
    for _ in range(count):
        roomy = [worker for worker in pending.values() if worker.has_room(size)]
        if not roomy:
            raise _full(candidates(workers, size, template), size, count, len(placements))
        best = max(
            roomy,
            key=lambda w: (w.id == prefer, w.has_prepared(template, size), w.free_memory_mib),
        )
        # Those still starting go first, then the largest, so that few are lost.
        kept = sorted(best.warm, key=lambda warm: (not warm.ready, warm.size.memory_mib))
        evicted = []
        while not best.has_room(size, kept):
            evicted.append(kept.pop())
        placements.append(Placement(best, tuple(evicted)))
        pending[best.id] = replace(
            best,
            used_memory_mib=best.used_memory_mib + size.memory_mib,
            sandboxes=best.sandboxes + 1,
            warm=tuple(kept),
        )
    return placements


def _full(workers: Sequence[Worker], size: Size, count: int, fitted: int) -> CaissonError:
    best = max(workers, key=lambda worker: worker.free_memory_mib)
    wanted = "another sandbox" if count == 1 else f"{count} more sandboxes (only for {fitted})"
    return CaissonError(
        Reason.NO_CAPACITY,
        f"There is no room for {wanted} of {size.memory_mib} MiB. The emptiest worker has "
        f"{max(best.free_memory_mib, 0)} of {best.report.capacity.memory_mib} MiB free and runs "
        f"{best.sandboxes} of {best.report.capacity.sandboxes} sandboxes. "
        "Suspend or delete a sandbox, or try again later.",
    )
