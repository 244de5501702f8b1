"""An owner for background work."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar, cast

from caisson_lib.base.errors import CaissonError

log = logging.getLogger(__name__)
T = TypeVar("T")


class Tasks:
    """Runs tasks until its block ends. Unlike a TaskGroup, one failing leaves the rest running."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._tasks:
            tasks, self._tasks = self._tasks, set()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts work with no caller or trace of its own. A failure is logged."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits work that goes on to its end even if the waiter is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        try:
            return await asyncio.shield(task)
        finally:
            # A failure is logged only if no caller is left to be told of it.
            if task.done():
                self._tasks.discard(task)
            else:
                task.add_done_callback(self._ended)

    def every(self, seconds: float, step: Callable[[], Awaitable[object]]) -> None:
        """Runs a step now and then after each pause, whatever it raises."""

        async def repeat() -> None:
            while True:
                try:
                    await step()
                except Exception as error:
                    _report(error, getattr(step, "__qualname__", ""))
                await asyncio.sleep(seconds)

        self.spawn(repeat())

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error, getattr(task.get_coro(), "__qualname__", ""))


@asynccontextmanager
async def concurrently(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Runs work for no longer than the block. If it fails, so does the block, with its error."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work)
            yield
            task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def gather_all(*works: Awaitable[T]) -> list[T]:
    """Raises the first failure only once all have ended, so that the caller can clean up."""
    results = await asyncio.gather(*works, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


def _report(error: BaseException, name: str) -> None:
    if isinstance(error, CaissonError):
        log.warning("task failed", extra={"task": name, "error": error.message})
    else:
        log.error("task failed", extra={"task": name}, exc_info=error)
