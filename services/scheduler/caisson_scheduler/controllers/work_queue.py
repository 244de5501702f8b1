"""Background work by name: one job of a name at a time, and a backoff for one that fails."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from weakref import WeakValueDictionary

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_scheduler.clients.retry import Backoff, is_outage

Job = Callable[[], Awaitable[object]]

_BACKOFF_SECONDS = 60


class WorkQueue:
    def __init__(self, tasks: Tasks, at_once: int, backoff: float = _BACKOFF_SECONDS) -> None:
        self._tasks = tasks
        self._at_once = at_once
        self._queues = WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._running: set[Hashable] = set()
        self._backoff = Backoff[Hashable](backoff)

    def __iter__(self) -> Iterator[Hashable]:
        """The names that `start` would pass over."""
        return iter([*self._running, *self._backoff])

    def start(self, name: Hashable, work: Job, queue: Hashable = None) -> None:
        """Each queue runs `at_once` jobs, whatever the others do."""
        if name not in self._running and name not in self._backoff:
            self._running.add(name)
            slots = self._queues.setdefault(queue, asyncio.Semaphore(self._at_once))
            self._tasks.spawn(self._run(name, work, slots))

    async def _run(self, name: Hashable, work: Job, slots: asyncio.Semaphore) -> None:
        try:
            async with slots:
                await work()
        except Exception as error:
            if not (isinstance(error, CaissonError) and is_outage(error)):
                self._backoff.add(name)
            raise
        finally:
            self._running.discard(name)
