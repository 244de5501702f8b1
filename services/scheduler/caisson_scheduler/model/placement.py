"""Chooses workers for sandboxes. Warm VMs use only the room that sandboxes leave, and give way."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from random import Random

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model import platforms
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.model.shape import Size
from caisson_scheduler.model.template_names import BUILT

# Three missed heartbeats.
RESPONSIVE_SECONDS = 7
# An idle worker scores 2. Having the sandbox's state is worth this much of that.
_AT_HAND_SCORE = 0.75
_EVICTION_SCORE = -0.25
_SHUFFLE_SCORE = 0.1

# Whether a worker answers, is not to be avoided, and has the template prepared; then its score.
Rank = tuple[bool, bool, bool, float]


@dataclass(frozen=True)
class Need:
    """What a sandbox asks of a worker."""

    size: Size
    template: str = ""
    # The snapshot that it starts from, and the platform that this was taken on.
    image_id: str = ""
    platform: str = ""
    # A worker that has its state at hand, whatever the last heartbeat said.
    prefer: str = ""
    # That worker has its disks, and takes it if it has room, even while drained or unhealthy.
    holds_disks: bool = False
    # Workers where such a start has failed lately come last. Those where this one has are out.
    avoid: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    # Otherwise, if no worker is healthy, one is tried all the same, and its error says why not.
    healthy_only: bool = False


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
    used_cpus: int = 0
    silent_seconds: float = 0
    # Since its last gap in heartbeats.
    online_seconds: float = 0
    # Empty, `drain` or `leave`.
    draining: str = ""
    # See `standing`.
    condemned: bool = False
    fenced: bool = False
    lost: bool = False
    removed: bool = False
    # It sends heartbeats, but does not answer calls.
    unreachable: bool = False

    @property
    def problem(self) -> str:
        """Why it cannot start VMs, if it cannot."""
        if not self.unreachable:
            return self.report.problem
        target = self.report.address.rpartition("@")[2]
        return f"The scheduler cannot reach it at {target}. {self.report.problem}".rstrip()

    @property
    def responsive(self) -> bool:
        return self.online and self.silent_seconds < RESPONSIVE_SECONDS

    @property
    def serving(self) -> bool:
        return self.online and not self.draining and not self.problem

    @cached_property
    def _prepared(self) -> frozenset[tuple[str, Size]]:
        return frozenset(
            (offer.name, Size(shape.cpus, shape.memory_mib, shape.disk_mib))
            for offer in (*self.report.templates, *self.report.built_templates)
            for shape in offer.prepared_shapes
        )

    @cached_property
    def _ease(self) -> float:
        """From 0 to 2: its free share of memory, and the share of a CPU that is left to have."""
        most = self.report.capacity
        memory = self.free_memory_mib / max(most.memory_mib, 1)
        return memory + most.cpus / max(most.cpus + self.used_cpus, 1)

    def rank(self, need: Need) -> Rank:
        """A worker that would first have to prepare the template comes after all that need not."""
        at_hand = self.id == need.prefer or need.image_id in self.report.cached_snapshots
        evicts = not self.has_room(need.size, self.warm)
        score = self._ease + _AT_HAND_SCORE * at_hand + _EVICTION_SCORE * evicts
        prepared = self.has_prepared(need.template, need.size)
        return self.responsive, self.id not in need.avoid, prepared, score

    @property
    def id(self) -> str:
        return self.report.worker_id

    @property
    def free_memory_mib(self) -> int:
        return self._memory_for_one_more(0)

    def _memory_for_one_more(self, warm: int) -> int:
        most, report = self.report.capacity.memory_mib, self.report
        if report.memory_limit_mib:
            vmms = (self.sandboxes + warm + 1) * report.overhead_mib
            most = min(most, report.memory_limit_mib - vmms)
        return most - self.used_memory_mib

    def can_resume(self, platform: str) -> bool:
        return not platform or platforms.can_resume(platform, self.report.platform)

    def offers(self, template: str) -> bool:
        return any(offer.name == template for offer in self.report.templates)

    def has_prepared(self, template: str, size: Size) -> bool:
        return (template, size) in self._prepared

    @property
    def has_room_for_a_base(self) -> bool:
        return len(self._prepared) < self.report.max_bases

    def holding(self, size: Size) -> "Worker":
        return replace(
            self,
            used_memory_mib=self.used_memory_mib + size.memory_mib,
            used_cpus=self.used_cpus + size.cpus,
            sandboxes=self.sandboxes + 1,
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
            and memory <= self._memory_for_one_more(len(beside))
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


def candidates(workers: Sequence[Worker], need: Need) -> list[Worker]:
    """The workers in service that could run such a sandbox if they were empty."""
    size, template = need.size, need.template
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
    # With none that can resume it, any worker will do to say what the snapshot lacks.
    if need.platform:
        able = [w for w in able if w.can_resume(need.platform) and not w.lost] or able
    online = [worker for worker in able if worker.online]
    if not online:
        raise NoWorkerError
    left = [w for w in online if not w.draining and w.id not in need.exclude]
    if healthy := [worker for worker in left if worker.serving]:
        return healthy
    if left and not need.healthy_only:
        return left
    why = "cannot start VMs, as `caisson worker ls` shows" if left else "is being drained"
    raise CaissonError(
        Reason.NO_CAPACITY,
        f"Every worker that could run this {why}. Try again later, or add a worker.",
    )


def ranks(workers: Sequence[Worker], need: Need) -> dict[str, Rank]:
    """Of those that have room."""
    return {w.id: w.rank(need) for w in candidates(workers, need) if w.has_room(need.size)}


def shortlist(ranked: Mapping[str, Rank], need: Need, length: int, chance: Random) -> list[str]:
    """The likely choices in a view that may be stale. Chance keeps a burst from piling up."""
    shuffled = [
        (rank[:-1], rank[-1] + chance.random() * _SHUFFLE_SCORE, name)
        for name, rank in ranked.items()
    ]
    return [*(each[-1] for each in heapq.nlargest(length, shuffled)), need.prefer]


def unknown_template(workers: Sequence[Worker], name: str) -> CaissonError:
    names = sorted({offer.name for worker in workers for offer in worker.report.templates})
    return CaissonError(
        Reason.TEMPLATE_NOT_FOUND,
        f"There is no template or snapshot {name!r}. The built-in templates are: "
        f"{', '.join(names)}. `caisson template ls` shows the others.",
    )


def place(workers: Sequence[Worker], need: Need, count: int = 1) -> list[Placement]:
    """Places `count` sandboxes, or none."""
    size, able = need.size, _holder(workers, need) or candidates(workers, need)
    pending = {worker.id: worker for worker in able}
    placements: list[Placement] = []
    for _ in range(count):
        roomy = [worker for worker in pending.values() if worker.has_room(size)]
        if not roomy:
            raise _full(able, size, count, len(placements))
        best = max(roomy, key=lambda worker: worker.rank(need))
        # Those still starting go first, then the largest, so that few are lost.
        kept = sorted(best.warm, key=lambda warm: (not warm.ready, warm.size.memory_mib))
        evicted = []
        while not best.has_room(size, kept):
            evicted.append(kept.pop())
        placements.append(Placement(best, tuple(evicted)))
        pending[best.id] = replace(best.holding(size), warm=tuple(kept))
    return placements


def _holder(workers: Sequence[Worker], need: Need) -> list[Worker]:
    if not need.holds_disks or need.prefer in need.exclude:
        return []
    return [w for w in workers if w.id == need.prefer and w.online and w.has_room(need.size)]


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
