"""Long work whose progress any number of callers can follow."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from caisson_lib.base.tasks import Tasks
from caisson_vmm.images.programs import Progress


class Job:
    def __init__(self, tasks: Tasks, work: Callable[[Progress], Coroutine[Any, Any, None]]) -> None:
        self._recent: deque[str] = deque(maxlen=100)
        self._count = 0
        self._news = asyncio.Event()
        self.task = tasks.spawn(work(self._report))
        self.task.add_done_callback(lambda _: self._wake())

    async def follow(self) -> AsyncIterator[str]:
        """Recent lines, then new ones until the work ends. Raises what the work raised."""
        seen = 0
        while True:
            news, done = self._news, self.task.done()
            unseen, seen = self._count - seen, self._count
            for line in list(self._recent)[-unseen:] if unseen else ():
                yield line
            if done:
                self.task.result()
                return
            await news.wait()

    def _report(self, line: str) -> None:
        self._recent.append(line)
        self._count += 1
        self._wake()

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
