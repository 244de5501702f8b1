"""Background work by name: one job of a name at a time, and a rest for one that fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_scheduler.operations.retry import is_outage

Name = TypeVar("Name", bound=Hashable)

_REST_SECONDS = 60


class Rests(Generic[Name]):
    """Names that are left alone for a while."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # The earliest first.
        self._until: dict[Name, float] = {}

    def add(self, name: Name) -> None:
        self._until.pop(name, None)
        self._until[name] = time.monotonic() + self._seconds

    def __contains__(self, name: Name) -> bool:
        return name in self._current()

    def __iter__(self) -> Iterator[Name]:
        return iter(self._current())

    def _current(self) -> dict[Name, float]:
        now = time.monotonic()
        while self._until and self._until[oldest := next(iter(self._until))] <= now:
            del self._until[oldest]
        return self._until


class Jobs:
    def __init__(self, tasks: Tasks, at_once: int, rest_seconds: float = _REST_SECONDS) -> None:
        self._tasks = tasks
        self._at_once = at_once
        self._queues = WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._running: set[Hashable] = set()
        self._resting = Rests[Hashable](rest_seconds)

    def __iter__(self) -> Iterator[Hashable]:
        """The names that `start` would pass over."""
        return iter([*self._running, *self._resting])

    def start(
        self, name: Hashable, work: Callable[[], Awaitable[object]], queue: Hashable = None
    ) -> None:
        """Each queue runs `at_once` jobs, whatever the others do."""
        if name not in self._running and name not in self._resting:
            self._running.add(name)
            slots = self._queues.setdefault(queue, asyncio.Semaphore(self._at_once))
            self._tasks.spawn(self._run(name, work, slots))

    async def _run(
        self, name: Hashable, work: Callable[[], Awaitable[object]], slots: asyncio.Semaphore
    ) -> None:
        try:
            async with slots:
                await work()
        except Exception as error:
            if not (isinstance(error, CaissonError) and is_outage(error)):
                self._resting.add(name)
            raise
        finally:
            self._running.discard(name)
