"""Tells a refusal, after which nothing was done, from an outage, after which anything may be."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.placement import NoWorkerError

log = logging.getLogger(__name__)
T = TypeVar("T")
Name = TypeVar("Name", bound=Hashable)

RETRY_SECONDS = 0.25


class StartError(CaissonError):
    """A worker's refusal to start a VM that another worker may be able to. See `failover`."""

    def __init__(self, worker_id: str, cause: CaissonError) -> None:
        super().__init__(cause.reason, cause.message)
        self.worker_id = worker_id


def is_outage(error: CaissonError) -> bool:
    unanswered = error.reason in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED)
    return unanswered and not isinstance(error, StartError)


@contextmanager
def ignoring_refusal(step: str) -> Iterator[None]:
    """For a step that the operation can end without. An outage is still raised, to be retried."""
    try:
        yield
    except CaissonError as error:
        if is_outage(error):
            raise
        log.warning("step refused", extra={"step": step, "error": error.message})


async def wait_for_a_worker(deadline: float) -> None:
    """The pause before a retry. Just after a start, the first heartbeat has yet to arrive."""
    if time.monotonic() >= deadline:
        raise NoWorkerError
    await asyncio.sleep(RETRY_SECONDS)


async def retry_until_worker_online(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await attempt()
        except NoWorkerError:
            await wait_for_a_worker(deadline)


class Backoff(Generic[Name]):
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
