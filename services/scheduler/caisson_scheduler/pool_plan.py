"""Which warm VM a worker should get next, and which it should lose."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from caisson_scheduler.builds.naming import BUILT
from caisson_scheduler.placement import Warm, Worker
from caisson_scheduler.shapes import Size

# A create counts for 1/e as much after this long.
DEMAND_SECONDS = 60
# A pool holds what would be asked of it in this long, which is time enough to refill it.
_HORIZON_SECONDS = 10


class PoolKey(NamedTuple):
    template: str
    size: Size


def members(worker: Worker, key: PoolKey) -> list[Warm]:
    return [warm for warm in worker.warm if (warm.template, warm.size) == key]


def target(demand: float, workers: int, least: int, most: int) -> int:
    """Warm VMs for each worker. `demand` is the fleet's creates, weighed by their age."""
    per_second = demand / DEMAND_SECONDS / max(workers, 1)
    return max(least, min(most, math.ceil(per_second * _HORIZON_SECONDS)))


def surplus(worker: Worker, wanted: Mapping[PoolKey, int]) -> list[Warm]:
    kept = {warm for key, most in wanted.items() for warm in members(worker, key)[:most]}
    return [warm for warm in worker.warm if warm not in kept]


def next_fill(worker: Worker, wanted: Mapping[PoolKey, int]) -> PoolKey | None:
    """The emptiest pool that there is room to add to. A worker starts one warm VM at a time."""
    if not worker.online or worker.draining or not all(warm.ready for warm in worker.warm):
        return None
    short = [
        key
        for key, most in wanted.items()
        if len(members(worker, key)) < most
        and worker.has_prepared(*key)
        and worker.has_room(key.size, worker.warm)
    ]
    return min(short, key=lambda key: len(members(worker, key)), default=None)


def next_to_prepare(worker: Worker, proven: Sequence[PoolKey]) -> PoolKey | None:
    """`proven` are the wanted pools that some worker has prepared."""
    if worker.responsive and not worker.draining:
        for key in proven:
            runs = key.template.startswith(BUILT) or worker.offers(key.template)
            if runs and worker.has_room(key.size) and not worker.has_prepared(*key):
                return key
    return None
