"""Background work by name: one job of a name at a time, and a backoff for one that fails."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_scheduler.clients.retry import Backoff, is_outage

Job = Callable[[], Awaitable[object]]

_BACKOFF_SECONDS = 60


class _Slots:
    """A free slot goes to the tenant that holds the fewest. Those that hold as many take turns."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: list[str] = []
        # A tenant that is given a slot moves to the end.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def held_by(self, tenant: str) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self._give_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._holders.remove(tenant)
                self._give_out()

    def _give_out(self) -> None:
        while self._waiting and len(self._holders) < self._count:
            tenant = min(self._waiting, key=self._holders.count)
            turns = self._waiting.pop(tenant)
            if not (turn := turns.popleft()).cancelled():
                self._holders.append(tenant)
                turn.set_result(None)
            if turns:
                self._waiting[tenant] = turns


class WorkQueue:
    def __init__(self, tasks: Tasks, at_once: int, backoff: float = _BACKOFF_SECONDS) -> None:
        self._tasks = tasks
        self._at_once = at_once
        self._queues = WeakValueDictionary[Hashable, _Slots]()
        self._running: set[Hashable] = set()
        self._backoff = Backoff[Hashable](backoff)

    def __iter__(self) -> Iterator[Hashable]:
        """The names that `start` would pass over."""
        return iter([*self._running, *self._backoff])

    def start(self, name: Hashable, work: Job, queue: Hashable = None, tenant: str = "") -> None:
        """Each queue runs `at_once` jobs, whatever the others do."""
        if name not in self._running and name not in self._backoff:
            self._running.add(name)
            slots = self._queues.setdefault(queue, _Slots(self._at_once))
            self._tasks.spawn(self._run(name, work, slots, tenant))

    async def _run(self, name: Hashable, work: Job, slots: _Slots, tenant: str) -> None:
        try:
            async with slots.held_by(tenant):
                await work()
        except Exception as error:
            if not (isinstance(error, CaissonError) and is_outage(error)):
                self._backoff.add(name)
            raise
        finally:
            self._running.discard(name)
