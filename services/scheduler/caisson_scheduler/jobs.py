"""Background work by name: one job of a name at a time, and a rest for one that fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable

from caisson_lib.errors import CaissonError
from caisson_lib.tasks import Tasks
from caisson_scheduler.outages import is_outage

_REST_SECONDS = 60


class Jobs:
    def __init__(self, tasks: Tasks, at_once: int, rest_seconds: float = _REST_SECONDS) -> None:
        self._tasks = tasks
        self._slots = asyncio.Semaphore(at_once)
        self._rest_seconds = rest_seconds
        self._running: set[Hashable] = set()
        self._resting: dict[Hashable, float] = {}

    def start(self, name: Hashable, work: Callable[[], Awaitable[object]]) -> None:
        now = time.monotonic()
        while self._resting and self._resting[oldest := next(iter(self._resting))] <= now:
            del self._resting[oldest]
        if name not in self._running and name not in self._resting:
            self._running.add(name)
            self._tasks.spawn(self._run(name, work))

    async def _run(self, name: Hashable, work: Callable[[], Awaitable[object]]) -> None:
        try:
            async with self._slots:
                await work()
        except Exception as error:
            if not (isinstance(error, CaissonError) and is_outage(error)):
                self._resting[name] = time.monotonic() + self._rest_seconds
            raise
        finally:
            self._running.discard(name)
