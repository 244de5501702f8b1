"""Chooses workers for sandboxes. Warm VMs use only spare capacity, and are evicted for them."""

import heapq
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model import platforms
from caisson_lib.model.labels import BUILD_LABEL
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State
from caisson_scheduler.model.template_names import BUILT
from caisson_scheduler.model.worker import (
    PlacementRequest,
    Rank,
    WarmVm,
    Worker,
)

_SHUFFLE_SCORE = 0.1


class Placement(NamedTuple):
    worker: Worker
    evicted: tuple[WarmVm, ...]


class NoWorkerError(CaissonError):
    def __init__(self) -> None:
        super().__init__(
            Reason.UNAVAILABLE,
            "No worker that could do this is online. Try again; if it lasts, run `caisson doctor`.",
        )


def candidates(workers: Sequence[Worker], request: PlacementRequest) -> list[Worker]:
    """The workers in service that could run such a sandbox if they were empty."""
    shape, template = request.shape, request.template
    if not workers:
        raise NoWorkerError
    anywhere = not template or template.startswith(BUILT)
    offering = [worker for worker in workers if anywhere or worker.offers(template)]
    if not offering:
        raise unknown_template(workers, template)
    able = [worker for worker in offering if worker.could_hold(shape)]
    if not able:
        most = max((w.report.capacity for w in offering), key=lambda limit: limit.memory_mib)
        raise CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"No worker can hold a sandbox of {shape}. "
            f"The largest allows {Shape(most.cpus, most.memory_mib, most.disk_mib)}.",
        )
    if request.recordings and not (able := [w for w in able if w.has_recordings]):
        raise CaissonError(
            Reason.NO_CAPACITY,
            "Every worker that could run this is of an earlier release, which has no recordings. "
            "Upgrade one.",
        )
    if request.reshapes and not (able := [w for w in able if w.report.resizes]):
        raise CaissonError(
            Reason.NO_CAPACITY,
            "Every worker that could run this is of an earlier release, which cannot resize. "
            "Upgrade one.",
        )
    # With none that can resume it, any worker will do to say what the snapshot lacks.
    if request.platform:
        able = [w for w in able if w.can_resume(request.platform) and not w.lost] or able
    online = [worker for worker in able if worker.online]
    if not online:
        raise NoWorkerError
    left = [w for w in online if not w.draining and w.id not in request.exclude]
    if healthy := [worker for worker in left if worker.serving]:
        return healthy
    if left and not request.healthy_only:
        return left
    why = "cannot start VMs, as `caisson worker ls` shows" if left else "is being drained"
    raise CaissonError(
        Reason.NO_CAPACITY,
        f"Every worker that could run this {why}. Try again later, or add a worker.",
    )


def ranks(workers: Sequence[Worker], request: PlacementRequest) -> dict[str, Rank]:
    """Of those that it fits on."""
    return {w.id: w.rank(request) for w in candidates(workers, request) if w.takes(request)}


def shortlist(
    ranked: Mapping[str, Rank], request: PlacementRequest, length: int, chance: Random
) -> list[str]:
    """The likely choices in a view that may be stale. Chance keeps a burst from piling up."""
    shuffled = [
        (rank[:-1], rank[-1] + chance.random() * _SHUFFLE_SCORE, name)
        for name, rank in ranked.items()
    ]
    return [*(each[-1] for each in heapq.nlargest(length, shuffled)), request.prefer]


def unknown_template(workers: Sequence[Worker], name: str) -> CaissonError:
    names = sorted({offer.name for worker in workers for offer in worker.report.templates})
    return CaissonError(
        Reason.TEMPLATE_NOT_FOUND,
        f"There is no template or snapshot {name!r}. The built-in templates are: "
        f"{', '.join(names)}. `caisson template ls` shows the others.",
    )


def place(workers: Sequence[Worker], request: PlacementRequest, count: int = 1) -> list[Placement]:
    """Places `count` sandboxes, or none."""
    shape, able = request.shape, _holder(workers, request) or candidates(workers, request)
    pending = {worker.id: worker for worker in able}
    placements: list[Placement] = []
    for _ in range(count):
        fitting = [worker for worker in pending.values() if worker.takes(request)]
        if not fitting:
            raise _full(able, shape, count, len(placements))
        best = max(fitting, key=lambda worker: worker.rank(request))
        # Those still starting go first, then the largest, so that few are lost.
        kept = sorted(best.warm, key=lambda warm: (not warm.ready, warm.shape.memory_mib))
        evicted = []
        while not best.takes(request, kept):
            evicted.append(kept.pop())
        placements.append(Placement(best, tuple(evicted)))
        pending[best.id] = replace(best.holding(shape, request.need), warm=tuple(kept))
    return placements


def _holder(workers: Sequence[Worker], request: PlacementRequest) -> list[Worker]:
    if not request.holds_disks or request.prefer in request.exclude:
        return []
    able = (w for w in workers if w.has_recordings or not request.recordings)
    able = (w for w in able if w.report.resizes or not request.reshapes)
    return [w for w in able if w.id == request.prefer and w.online and w.takes(request)]


def _full(workers: Sequence[Worker], shape: Shape, count: int, fitted: int) -> CaissonError:
    best = max(workers, key=lambda worker: worker.free_memory_mib)
    most, in_use = best.report.capacity, ""
    if best.report.HasField("memory"):
        in_use = f", has {best.report.memory.spare_mib} MiB to spare by real use,"
    wanted = "another sandbox" if count == 1 else f"{count} more sandboxes (only for {fitted})"
    return CaissonError(
        Reason.NO_CAPACITY,
        f"There is no room for {wanted} of {shape.memory_mib} MiB. The emptiest worker has "
        f"promised {best.used_memory_mib} of {most.memory_mib * best.overcommit:.0f} MiB{in_use} "
        f"and runs {best.sandboxes} of {most.sandboxes} sandboxes. "
        "Suspend or delete a sandbox, or try again later.",
    )


def shard_of(known: Sequence[Worker], live: Sequence[int], replica_id: int) -> list[Worker]:
    """The workers that one scheduler reconciles. An overlap, as replicas change, does no harm."""
    if replica_id not in live:
        return list(known)
    return [w for w in known if live[zlib.crc32(w.id.encode()) % len(live)] == replica_id]


def movable(worker: Worker, its: Sequence[Sandbox], known: Sequence[Worker]) -> list[Sandbox]:
    """What a drain suspends. A build cannot be moved, and is left to finish.

    One that runs goes only if it fits elsewhere, unless its worker is about to stop.
    """
    source = worker.report.platform
    alike = {w.id: w for w in known if platforms.can_resume(source, w.report.platform)}
    chosen = []
    for sandbox in its:
        if sandbox.state not in (State.RUNNING, State.PAUSED) or BUILD_LABEL in sandbox.labels:
            continue
        if sandbox.state is State.RUNNING and worker.draining != "leave":
            request = PlacementRequest(
                sandbox.shape, healthy_only=True, recordings=sandbox.uses_recordings
            ).of(sandbox)
            try:
                (placement,) = place(list(alike.values()), request)
            except CaissonError:
                continue
            alike[placement.worker.id] = placement.worker.holding(sandbox.shape, request.need)
        if sandbox.operation is None:
            chosen.append(sandbox)
    return chosen
