"""The order in which calls that wait for room are served.

A call passes two lines. It first waits for its tenant's own quotas, in order of arrival, and holds
up only calls that need the same quota. It then waits for what all tenants share: the workers, and
any quota on the root scope. There it is given a round, as in self-clocked fair queueing, so that
tenants take turns and no call waits for ever. While it does not fit, room is kept for it.

Every scheduler reaches the same verdicts from the same records. A verdict reserves nothing: the
call must still be placed, which is what keeps capacity and quotas exact.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import lineage, tenant_of
from caisson_scheduler.model.placement import candidates, place
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.worker import Need, PlacementRequest, Worker

# A call takes one of its tenant's rounds for each this much memory.
ROUND_MIB = 512
# A call that does not fit has one more worker kept for it each time that this has passed.
WIDEN_SECONDS = 30
_RETRY_SECONDS = 1
_NOTHING = Shape(0, 0, 0)
_UNITS = ("sandboxes", "CPUs", "MiB of memory", "MiB of storage")


class Cause(StrEnum):
    ROOM = auto()
    QUOTA = auto()


class Amounts(NamedTuple):
    """What quotas limit."""

    sandboxes: int = 0
    cpus: int = 0
    memory_mib: int = 0
    storage_mib: int = 0


class Allowance(NamedTuple):
    """A scope's quota, with None for no limit, and its usage. Both are in the order of Amounts."""

    most: tuple[int | None, ...]
    held: tuple[int, ...]


@dataclass(frozen=True)
class Demand:
    scope: str
    request: PlacementRequest
    count: int = 1
    # The shape so far of a sandbox that exists, and is to be given a VM.
    before: Shape | None = None
    # The CPUs and memory of that shape count against its quotas already.
    prepaid: bool = False
    # It is a fork of a sandbox that has a VM, which takes as much room as each copy.
    beside_parent: bool = False

    @property
    def memory_mib(self) -> int:
        return self.count * self.request.shape.memory_mib

    @cached_property
    def amounts(self) -> Amounts:
        """What it adds to its scope's usage."""
        shape, before = self.request.shape, self.before or _NOTHING
        held = before if self.prepaid else _NOTHING
        more = (
            int(not self.before),
            shape.cpus - held.cpus,
            shape.memory_mib - held.memory_mib,
            shape.memory_mib + shape.disk_mib - before.memory_mib - before.disk_mib,
        )
        return Amounts(*(self.count * max(each, 0) for each in more))


@dataclass(frozen=True)
class Waiter:
    id: str
    demand: Demand
    # Rises with each arrival.
    position: int
    waited_seconds: float = 0
    # None until it has passed its tenant's quotas.
    round: int | None = None
    # Caisson took its sandbox's VM away, so it goes before all callers.
    urgent: bool = False


@dataclass(frozen=True)
class Verdict:
    round: int | None = None
    # What it waits for. With none and no error, it is its turn.
    cause: Cause | None = None
    # Why it cannot go. With no cause, it never could.
    error: CaissonError | None = None
    # Workers whose room belongs to calls before it.
    taken: frozenset[str] = frozenset()


def decide(
    waiters: Iterable[Waiter], workers: Sequence[Worker], allowances: Mapping[str, Allowance]
) -> dict[str, Verdict]:
    """A verdict for each waiter. `allowances` has the scopes that have a quota."""
    verdicts: dict[str, Verdict] = {}
    quotas, room, passed = _Quotas(allowances), _Room(workers), []
    for waiter in sorted(waiters, key=lambda each: each.position):
        demand = waiter.demand
        own = [scope for scope in lineage(demand.scope) if scope]
        if never := quotas.never(demand) or room.never(demand):
            verdicts[waiter.id] = Verdict(error=never)
        elif error := quotas.take(demand, own):
            verdicts[waiter.id] = Verdict(cause=Cause.QUOTA, error=error)
        else:
            passed.append(waiter)
    for waiter in in_order(passed):
        if error := quotas.take(waiter.demand, [""]):
            verdicts[waiter.id] = Verdict(waiter.round, Cause.QUOTA, error)
        else:
            verdicts[waiter.id] = room.take(waiter)
    return verdicts


def in_order(waiters: Sequence[Waiter]) -> list[Waiter]:
    """Gives each newcomer a round: after the one being served, and after its tenant's others."""
    old = [each for each in waiters if each.round is not None]
    serving = min((each.round or 0 for each in old if not each.urgent), default=0)
    next_round: dict[str, int] = {}

    def count(waiter: Waiter) -> Waiter:
        if not waiter.urgent:
            tenant = tenant_of(waiter.demand.scope)
            after = (waiter.round or 0) + math.ceil(waiter.demand.memory_mib / ROUND_MIB)
            next_round[tenant] = max(next_round.get(tenant, 0), after)
        return waiter

    ordered = [count(each) for each in old]
    for waiter in sorted(waiters, key=lambda each: each.position):
        if waiter.round is None:
            own = next_round.get(tenant_of(waiter.demand.scope), 0)
            ordered.append(count(replace(waiter, round=max(serving + 1, own))))
    return sorted(ordered, key=lambda each: (not each.urgent, each.round, each.position))


class _Quotas:
    def __init__(self, allowances: Mapping[str, Allowance]) -> None:
        self._most = {scope: allowance.most for scope, allowance in allowances.items()}
        self._held = {scope: list(allowance.held) for scope, allowance in allowances.items()}
        # The limits that an earlier call waits for.
        self._awaited: set[tuple[str, int]] = set()

    def _limits(self, demand: Demand, scopes: Iterable[str]) -> Iterator[tuple[str, int, int, int]]:
        """Those that it counts against: the scope, which amount, the most, and how much more."""
        for scope in scopes:
            for index, most in enumerate(self._most.get(scope, ())):
                if most is not None and (more := demand.amounts[index]):
                    yield scope, index, most, more

    def never(self, demand: Demand) -> CaissonError | None:
        count = demand.count + demand.beside_parent
        for scope, index, most, _ in self._limits(demand, lineage(demand.scope)):
            if Demand(demand.scope, demand.request, count).amounts[index] > most:
                return CaissonError(
                    Reason.QUOTA_EXCEEDED,
                    f"{_past(scope, index, most)} even if it held nothing else. "
                    "Ask for less, or have the quota raised.",
                )
        return None

    def take(self, demand: Demand, scopes: Iterable[str]) -> CaissonError | None:
        limits = list(self._limits(demand, scopes))
        short = [
            (scope, index, most)
            for scope, index, most, more in limits
            if (scope, index) in self._awaited or self._held[scope][index] + more > most
        ]
        if short:
            self._awaited.update((scope, index) for scope, index, _ in short)
            return CaissonError(
                Reason.QUOTA_EXCEEDED,
                f"{_past(*short[0])}, counting the calls that wait before it. "
                "Delete a sandbox, or have the quota raised. `caisson usage` shows what is held.",
                _RETRY_SECONDS,
            )
        for scope, index, _, more in limits:
            self._held[scope][index] += more
        return None


def _past(scope: str, index: int, most: int) -> str:
    return f"This would take scope {scope or '/'} past its quota of {most} {_UNITS[index]}"


class _Room:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = {worker.id: worker for worker in workers}
        # One that is away or drained may come back.
        self._empty = [w.emptied() for w in workers if not (w.lost or w.removed)]
        self._kept: frozenset[str] = frozenset()
        self._given: frozenset[str] = frozenset()
        # Most calls ask for the same, and room only shrinks as they are gone through.
        self._most: dict[object, int] = {}
        self._refused: set[object] = set()

    def never(self, demand: Demand) -> CaissonError | None:
        shape, platform = demand.request.shape, demand.request.platform
        wanted = demand.count + demand.beside_parent
        if (key := (shape, platform, demand.request.need, wanted)) not in self._most:
            able = [worker for worker in self._empty if worker.can_resume(platform)] or self._empty
            self._most[key] = _slots(able, demand.request, wanted) if able else wanted
        if (most := self._most[key]) >= wanted:
            return None
        what = "a sandbox" if demand.count == 1 else f"{demand.count} sandboxes"
        parent = " beside their parent" * demand.beside_parent
        return CaissonError(
            Reason.IMPOSSIBLE_SIZE,
            f"The workers could not hold {what} of {shape.memory_mib} MiB{parent} even if they ran "
            f"nothing else. They have room for {most} in all. Ask for less, or add a worker.",
        )

    def take(self, waiter: Waiter) -> Verdict:
        demand = waiter.demand
        if (key := (demand.count, _constraints(demand.request))) in self._refused:
            return Verdict(waiter.round, Cause.ROOM, _behind_others(demand))
        request = replace(demand.request, exclude=demand.request.exclude | self._kept)
        try:
            placements = place(list(self._workers.values()), request, demand.count)
        except CaissonError as error:
            if error.reason not in (Reason.NO_CAPACITY, Reason.UNAVAILABLE):
                return Verdict(error=error)
            why = _behind_others(demand) if self._kept or self._given else error
            self._refused.add(key)
            self._kept |= self._to_keep(waiter)
            return Verdict(waiter.round, Cause.ROOM, why)
        own = [placement.worker.id for placement in placements]
        for name in own:
            self._workers[name] = self._workers[name].holding(request.shape, request.need)
        taken = self._kept | self._given.difference(own)
        self._given = self._given.union(own)
        return Verdict(waiter.round, taken=taken)

    def _to_keep(self, waiter: Waiter) -> frozenset[str]:
        """Those that have room for part of it, and the emptiest others for the rest.

        Beyond those, never over half, since one large sandbox would leave a fleet's gaps unused.
        """
        demand = waiter.demand
        try:
            able = candidates(list(self._workers.values()), demand.request)
        except CaissonError:
            return frozenset()
        # A preempted sandbox that hopes for its whole size is content with less in a while.
        if demand.request.need is Need.WHOLE and (until := demand.request.turn_time):
            able = [worker for worker in able if worker.heartbeat_time >= until]
        partly = [worker for worker in able if worker.takes(demand.request)]
        missing = max(demand.count - _slots(partly, demand.request, demand.count), 0)
        others = sorted(
            (worker for worker in able if not worker.takes(demand.request)),
            key=lambda worker: -worker.free_memory_mib,
        )
        more = max(
            missing,
            min(missing + int(waiter.waited_seconds // WIDEN_SECONDS), (len(able) + 1) // 2),
        )
        return frozenset(worker.id for worker in (*partly, *others[:more]))


def _behind_others(demand: Demand) -> CaissonError:
    return CaissonError(
        Reason.NO_CAPACITY,
        f"There is no room for {demand.memory_mib} MiB more, and other calls wait before this one. "
        "Suspend or delete a sandbox, or try again later.",
    )


def _constraints(request: PlacementRequest) -> PlacementRequest:
    """Without what only makes one worker better than another."""
    prefer = request.prefer * request.holds_disks
    return replace(request, object_id="", prefer=prefer, has_files=False, avoid=frozenset())


def _slots(workers: Iterable[Worker], request: PlacementRequest, enough: int) -> int:
    """How many such sandboxes fit on these workers, counted until there are enough."""
    found = 0
    for worker in workers:
        filled = worker
        while found < enough and filled.takes(request):
            filled, found = filled.holding(request.shape, request.need), found + 1
    return found
