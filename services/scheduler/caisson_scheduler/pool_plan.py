"""Which warm VM a worker should get next, and which it should lose."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_scheduler.placement import Warm, Worker
from caisson_scheduler.shapes import Size


class PoolKey(NamedTuple):
    template: str
    size: Size


def members(worker: Worker, key: PoolKey) -> list[Warm]:
    return [warm for warm in worker.warm if (warm.template, warm.size) == key]


def surplus(worker: Worker, wanted: Sequence[PoolKey], target: int) -> list[Warm]:
    kept = {warm for key in wanted for warm in members(worker, key)[:target]}
    return [warm for warm in worker.warm if warm not in kept]


def next_fill(worker: Worker, wanted: Sequence[PoolKey], target: int) -> PoolKey | None:
    """The emptiest pool that there is room to add to. A worker starts one warm VM at a time."""
    if not worker.online or not all(warm.ready for warm in worker.warm):
        return None
    short = [
        key
        for key in wanted
        if len(members(worker, key)) < target
        and worker.has_prepared(*key)
        and worker.has_room(key.size, worker.warm)
    ]
    return min(short, key=lambda key: len(members(worker, key)), default=None)
