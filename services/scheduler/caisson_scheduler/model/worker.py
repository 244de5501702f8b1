"""A worker as the scheduler sees it: what it has room for, and how well it suits a request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum, auto
from functools import cached_property

from caisson_lib.model import platforms
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest, MemoryReport
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.shape import Shape

# Three missed heartbeats.
RESPONSIVE_SECONDS = 7
# An idle worker scores 2. Having the sandbox's state is worth this much of that.
_LOCALITY_SCORE = 0.75
_EVICTION_SCORE = -0.25
# Until its worker has measured it, a VM counts for this share of its size, and this much at least.
_NEW_SHARE, _NEW_LEAST_MIB = 8, 64
# For this long a busy sandbox that was preempted waits for room to be full. Then it takes a turn.
_TURN = timedelta(seconds=15)

# Whether a worker answers, is not to be avoided, and has the template prepared or the sandbox's
# files; then its score.
Rank = tuple[bool, bool, bool, float]


class Need(StrEnum):
    """How much free memory a sandbox needs on a worker that is overcommitted, or would be."""

    # Enough to start, out of what is spare.
    USUAL = auto()
    # Its whole size, out of what is spare.
    RESERVED = auto()
    # These two are for preempted sandboxes, whose place under the ratio others may have taken.
    # Its whole size.
    WHOLE = auto()
    # None, so long as no VM is held. If it grows, others are preempted in their turn.
    TURN = auto()


def _at_start(memory_mib: int, vms: int = 1) -> int:
    return max(memory_mib // _NEW_SHARE, vms * _NEW_LEAST_MIB, 0)


@dataclass(frozen=True)
class PlacementRequest:
    """What a sandbox asks of a worker."""

    shape: Shape
    template: str = ""
    # The snapshot that it starts from, and the platform that this was taken on.
    object_id: str = ""
    platform: str = ""
    # A worker that has its state cached, whatever the last heartbeat said.
    prefer: str = ""
    # That worker has its disks, and takes it if it fits, even while drained or unhealthy.
    holds_disks: bool = False
    # That worker has just suspended it, and resumes it from its own files, however busy it is.
    has_files: bool = False
    # Workers where such a start has failed lately come last. Those where this one has are out.
    avoid: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    # Otherwise, if no worker is healthy, one is tried all the same, and its error says why not.
    healthy_only: bool = False
    # Its policy names a recording.
    recordings: bool = False
    need: Need = Need.USUAL
    # When a need of WHOLE becomes one of TURN.
    turn_time: datetime | None = None
    # It may start from a stored object of another shape.
    reshapes: bool = False
    # It has a VM of this shape on `prefer`, whose room the new one takes over.
    replaces: Shape | None = None

    def of(self, sandbox: Sandbox) -> "PlacementRequest":
        """With the need of this sandbox."""
        if sandbox.reserve_memory:
            return replace(self, need=Need.RESERVED)
        if sandbox.preempted is Preempted.BUSY:
            return replace(self, need=Need.WHOLE, turn_time=sandbox.update_time + _TURN)
        return replace(self, need=Need.TURN if sandbox.preempted else Need.USUAL)


@dataclass(frozen=True)
class WarmVm:
    id: str
    template: str
    shape: Shape
    ready: bool


@dataclass(frozen=True)
class Worker:
    report: HeartbeatRequest
    online: bool
    heartbeat_time: datetime
    # Of sandboxes alone, without warm VMs.
    used_memory_mib: int
    sandboxes: int
    warm: tuple[WarmVm, ...]
    used_cpus: int = 0
    silent_seconds: float = 0
    # Since its last gap in heartbeats.
    online_seconds: float = 0
    # Empty, `drain` or `leave`.
    draining: str = ""
    # See `worker_lease`.
    lease_revoked: bool = False
    fenced: bool = False
    lost: bool = False
    removed: bool = False
    # It sends heartbeats, but does not answer calls.
    unreachable: bool = False
    # The part of `used_memory_mib` that is of sandboxes which reserve theirs.
    reserved_memory_mib: int = 0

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

    @property
    def takes_checkpoints(self) -> bool:
        """One that still writes version 1 of the store stops a guest to scan its whole disk."""
        return self.responsive and not self.unreachable and self.report.encrypts

    @property
    def has_recordings(self) -> bool:
        """They came in the same release as encryption. An older gateway would go to the hosts."""
        return self.report.encrypts

    @cached_property
    def _prepared(self) -> frozenset[tuple[str, Shape]]:
        return frozenset(
            (offer.name, Shape.of(shape))
            for offer in (*self.report.templates, *self.report.built_templates)
            for shape in offer.prepared_shapes
        )

    @cached_property
    def _headroom(self) -> float:
        """From 0 to 2: its free share of memory, and the share of a CPU that is left to have."""
        most = self.report.capacity
        memory = self._under_ratio(0, self.overcommit) / max(most.memory_mib * self.overcommit, 1)
        if self.report.HasField("memory"):
            unused = self.report.memory.free_mib - self._unmeasured_mib(())
            memory = min(memory, unused / max(most.memory_mib, 1))
        return memory + most.cpus / max(most.cpus + self.used_cpus, 1)

    def rank(self, request: PlacementRequest) -> Rank:
        """A worker that would first have to prepare the template comes after all that need not."""
        local = self.id == request.prefer or request.object_id in self.report.cached_snapshots
        evicts = not self.takes(request, self.warm)
        score = self._headroom + _LOCALITY_SCORE * local + _EVICTION_SCORE * evicts
        shape = request.shape
        prepared = self.has_prepared(request.template, shape)
        # A preempted sandbox that is squeezed in where it was would only have another preempted.
        ready = prepared or (request.has_files and self.id == request.prefer and self.fits(shape))
        return self.responsive, self.id not in request.avoid, ready, score

    @property
    def id(self) -> str:
        return self.report.worker_id

    @property
    def overcommit(self) -> float:
        return max(self.report.memory.overcommit, 1)

    @property
    def free_memory_mib(self) -> int:
        """What the sizes of new sandboxes could add up to, if they use as little as most do."""
        spare = self.report.memory.spare_mib - self._unmeasured_mib(())
        by_use = min(self._under_ratio(0, self.overcommit), spare * _NEW_SHARE)
        return max(by_use, 0 if self.report.memory.short else self._under_ratio(0, 1))

    def _under_ratio(self, warm: int, ratio: float) -> int:
        """The size that one more sandbox could have, whatever the others really use."""
        most, report = self.report.capacity.memory_mib * ratio, self.report
        if report.memory_limit_mib:
            vmms = (self.sandboxes + warm + 1) * report.overhead_mib
            most = min(most, report.memory_limit_mib * ratio - vmms)
        return int(most) - self.used_memory_mib

    def _unmeasured_mib(self, warm: Sequence[WarmVm]) -> int:
        """What its last report lacks, with these warm VMs in place of those that it has."""
        measured = self.report.memory
        sizes = self.used_memory_mib + sum(each.shape.memory_mib for each in self.warm)
        vms = self.sandboxes + len(self.warm)
        return (
            _at_start(sizes - measured.measured_mib, vms - measured.measured_vms)
            + max(self.reserved_memory_mib - measured.measured_reserved_mib, 0)
            + sum(_at_start(each.shape.memory_mib) for each in warm)
            - sum(_at_start(each.shape.memory_mib) for each in self.warm)
        )

    def _has_memory(self, size: int, beside: Sequence[WarmVm], need: Need) -> bool:
        sizes, measured = size + sum(w.shape.memory_mib for w in beside), self.report.memory
        if sizes <= self._under_ratio(len(beside), 1) and (need is Need.TURN or not measured.short):
            return not measured.holding
        if self.overcommit == 1 or measured.holding:
            return False
        taken = self._unmeasured_mib(beside)
        if need in (Need.WHOLE, Need.TURN):
            return taken + (size if need is Need.WHOLE else 0) <= measured.free_mib
        taken += size if need is Need.RESERVED else _at_start(size)
        # What is spare reads as zero while the worker is short, however short.
        has_spare = taken <= measured.spare_mib and not measured.short
        return has_spare and sizes <= self._under_ratio(len(beside), self.overcommit)

    def can_resume(self, platform: str) -> bool:
        return not platform or platforms.can_resume(platform, self.report.platform)

    def offers(self, template: str) -> bool:
        return any(offer.name == template for offer in self.report.templates)

    def has_prepared(self, template: str, shape: Shape) -> bool:
        return (template, shape) in self._prepared

    @property
    def can_add_base(self) -> bool:
        return len(self._prepared) < self.report.max_bases

    def holding(self, shape: Shape, need: Need = Need.USUAL) -> "Worker":
        reserved = shape.memory_mib if need is Need.RESERVED else 0
        return replace(
            self,
            reserved_memory_mib=self.reserved_memory_mib + reserved,
            used_memory_mib=self.used_memory_mib + shape.memory_mib,
            used_cpus=self.used_cpus + shape.cpus,
            sandboxes=self.sandboxes + 1,
        )

    def emptied(self) -> "Worker":
        """As it would be with no VM on it."""
        report = HeartbeatRequest()
        report.CopyFrom(self.report)
        if report.HasField("memory"):
            whole = report.capacity.memory_mib
            empty = MemoryReport(
                overcommit=self.overcommit, free_mib=whole, spare_mib=whole * 7 // 8
            )
            report.memory.CopyFrom(empty)
        bare = replace(self, report=report, warm=(), sandboxes=0, used_cpus=0)
        return replace(bare, used_memory_mib=0, reserved_memory_mib=0)

    def takes(self, request: PlacementRequest, beside: Sequence[WarmVm] = ()) -> bool:
        if request.replaces and self.id == request.prefer and self.sandboxes:
            size = request.replaces.memory_mib
            reserved = size if request.need is Need.RESERVED else 0
            rest = replace(
                self,
                used_memory_mib=self.used_memory_mib - size,
                reserved_memory_mib=self.reserved_memory_mib - reserved,
                sandboxes=self.sandboxes - 1,
            )
            return rest.takes(replace(request, replaces=None), beside)
        its_turn = request.turn_time and request.turn_time <= self.heartbeat_time
        return self.fits(request.shape, beside, Need.TURN if its_turn else request.need)

    def could_hold(self, shape: Shape) -> bool:
        most = self.report.capacity
        return (
            shape.cpus <= most.cpus
            and shape.memory_mib <= most.memory_mib
            and shape.disk_mib <= most.disk_mib
        )

    def fits(self, shape: Shape, beside: Sequence[WarmVm] = (), need: Need = Need.USUAL) -> bool:
        return (
            self.could_hold(shape)
            and self._has_memory(shape.memory_mib, beside, need)
            and self.sandboxes + len(beside) < self.report.capacity.sandboxes
        )
