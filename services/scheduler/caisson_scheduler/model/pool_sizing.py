"""Which pools are kept, which warm VM a worker should get next, and which it should lose."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.template_names import BUILT
from caisson_scheduler.model.worker import WarmVm, Worker

# A create counts for 1/e as much after this long: towards a pool's size, and towards keeping it.
DEMAND_SECONDS = 60
POPULARITY_SECONDS = 3600
# A pool holds what would be asked of it in this long, which is time enough to refill it.
_HORIZON_SECONDS = 10
# A pool is replaced only by one that is this much more popular, or equals would take turns.
_KEPT_WEIGHT = 2
# A tenant with more than this many built templates of less popularity gets no pool for those. It
# runs each a few times, as an evaluation does, and the pools would only keep their bases on disk.
RARE_COUNT = 8
_RARE_POPULARITY = 10


class PoolKey(NamedTuple):
    template: str
    shape: Shape


class PoolUse(NamedTuple):
    tenant: str
    key: PoolKey
    popularity: float
    kept: bool


class Pool(NamedTuple):
    tenant: str
    # Warm VMs for each worker.
    target: int


def choose(uses: Sequence[PoolUse], limit: int) -> dict[PoolKey, str]:
    """The pools to keep, and for whom: each tenant's most used, then each one's next, in turn."""
    rare = {x for x in uses if x.key.template.startswith(BUILT) and x.popularity < _RARE_POPULARITY}
    counts = Counter(use.tenant for use in rare)
    uses = [use for use in uses if use not in rare or counts[use.tenant] <= RARE_COUNT]
    weights = {use: use.popularity * (_KEPT_WEIGHT if use.kept else 1) for use in uses}
    totals = defaultdict[PoolKey, float](float)
    places: dict[PoolUse, int] = {}
    taken = Counter[str]()
    for use in sorted(uses, key=lambda use: (-weights[use], use.key, use.tenant)):
        totals[use.key] += weights[use]
        places[use] = taken[use.tenant] = taken[use.tenant] + 1
    chosen: dict[PoolKey, str] = {}
    for use in sorted(places, key=lambda use: (places[use], -totals[use.key])):
        if len(chosen) < limit:
            chosen.setdefault(use.key, use.tenant)
    return chosen


def members(worker: Worker, key: PoolKey) -> list[WarmVm]:
    return [warm for warm in worker.warm if (warm.template, warm.shape) == key]


def target(demand: float, workers: int, least: int, most: int) -> int:
    """Warm VMs for each worker. `demand` is the fleet's creates, weighed by their age."""
    per_second = demand / DEMAND_SECONDS / max(workers, 1)
    return max(least, min(most, math.ceil(per_second * _HORIZON_SECONDS)))


def allocate(worker: Worker, wanted: Mapping[PoolKey, Pool]) -> dict[PoolKey, int]:
    """The targets, cut down to the worker's spare capacity. Tenants get equal memory of that."""
    asked = sorted(
        (number, key.shape.memory_mib, key, pool.tenant)
        for key, pool in wanted.items()
        for number in range(pool.target)
        if worker.has_prepared(*key) or number < len(members(worker, key))
    )
    held = Counter[str]()
    queue = []
    for _, memory_mib, key, tenant in asked:
        held[tenant] += memory_mib
        queue.append((held[tenant], key))
    allocated = dict.fromkeys(wanted, 0)
    beside: list[WarmVm] = []
    for _, key in sorted(queue):
        if worker.fits(key.shape, beside):
            beside.append(WarmVm("", *key, ready=True))
            allocated[key] += 1
    return allocated


def surplus(worker: Worker, wanted: Mapping[PoolKey, int]) -> list[WarmVm]:
    kept = {warm for key, most in wanted.items() for warm in members(worker, key)[:most]}
    return [warm for warm in worker.warm if warm not in kept]


def next_fill(
    worker: Worker, wanted: Mapping[PoolKey, int], backing_off: Collection[PoolKey] = ()
) -> PoolKey | None:
    """The emptiest pool that can be added to. A worker starts one warm VM at a time."""
    if not worker.serving or not all(warm.ready for warm in worker.warm):
        return None
    short = [
        key
        for key, most in wanted.items()
        if len(members(worker, key)) < most
        and key not in backing_off
        and worker.has_prepared(*key)
        and worker.fits(key.shape, worker.warm)
    ]
    return min(short, key=lambda key: len(members(worker, key)), default=None)


def to_prepare(worker: Worker, proven: Sequence[PoolKey]) -> list[PoolKey]:
    """`proven` are the wanted pools that some worker has prepared, those in most demand first.

    They get half of a worker's bases at most, so that they do not evict each other.
    """
    if not (worker.responsive and worker.serving):
        return []
    return [
        key
        for key in proven[: worker.report.max_bases // 2]
        if (key.template.startswith(BUILT) or worker.offers(key.template))
        and worker.fits(key.shape)
        and not worker.has_prepared(*key)
    ]
