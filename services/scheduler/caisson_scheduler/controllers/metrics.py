"""The fleet's gauges. They come from the database, so every replica reports the same."""

import time

from prometheus_client import Metric

from caisson_lib.database import Database
from caisson_lib.observability.metrics import gauge, gauges
from caisson_lib.settings.scheduler import LEAST_DISK_MIB, LEAST_MEMORY_MIB
from caisson_scheduler.db import sandboxes, waiters, workers
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State
from caisson_scheduler.model.worker import Worker

_SMALLEST = Shape(1, LEAST_MEMORY_MIB, LEAST_DISK_MIB)


class OperationAges:
    """How long operations have been seen for, since their records hold no start."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}

    def oldest(self, under_way: list[str], now: float) -> float:
        self._first_seen = {each: self._first_seen.get(each, now) for each in under_way}
        return now - min(self._first_seen.values(), default=now)


def _room_mib(worker: Worker) -> int:
    return max(worker.free_memory_mib, 0) if worker.fits(_SMALLEST) else 0


async def read_gauges(database: Database, ages: OperationAges) -> list[Metric]:
    async with database.connection() as connection:
        found = await sandboxes.count_by_state(connection)
        under_way = await sandboxes.operation_ids(connection)
        known = await workers.load(connection)
        waiting = await waiters.totals(connection)
    states = {state.value: found.get(state, 0) for state in State if state != State.DELETED}
    online = [worker for worker in known if worker.online]
    serving = [worker for worker in online if worker.serving]
    return [
        gauges("sandboxes", "Sandboxes that have not been deleted.", "state", states),
        gauge(
            "oldest_operation_seconds",
            "The age of the oldest operation under way, from the first scrape that saw it.",
            ages.oldest(under_way, time.monotonic()),
        ),
        gauges(
            "workers",
            "Workers on record.",
            "state",
            {"online": len(online), "offline": len(known) - len(online)},
        ),
        gauge(
            "unhealthy_workers",
            "Online workers that cannot start VMs.",
            sum(bool(worker.problem) for worker in online),
        ),
        gauge(
            "warm_machines",
            "Warm VMs that a create could claim.",
            sum(warm.ready for worker in online for warm in worker.warm),
        ),
        gauge(
            "fleet_memory_bytes",
            "Memory that online workers have for sandboxes.",
            sum(worker.report.capacity.memory_mib for worker in online) << 20,
        ),
        gauge(
            "fleet_memory_reserved_bytes",
            "The part of it that sandboxes hold.",
            sum(worker.used_memory_mib for worker in online) << 20,
        ),
        gauge("serving_workers", "Workers that take new sandboxes.", len(serving)),
        gauge(
            "fleet_room_bytes",
            "What the sizes of the sandboxes that they could still take add up to.",
            sum(map(_room_mib, serving)) << 20,
        ),
        gauge(
            "fleet_empty_room_bytes",
            "The same, if they were empty.",
            sum(_room_mib(worker.emptied()) for worker in serving) << 20,
        ),
        gauges(
            "queue_calls",
            "Calls that wait for room or for a quota.",
            "waits_for",
            {cause: total.calls for cause, total in waiting.items()},
        ),
        gauges(
            "queue_memory_bytes",
            "The memory that they ask for.",
            "waits_for",
            {cause: total.memory_mib << 20 for cause, total in waiting.items()},
        ),
        gauges(
            "queue_oldest_seconds",
            "The longest that one of them has waited.",
            "waits_for",
            {cause: total.oldest_seconds for cause, total in waiting.items()},
        ),
    ]
