"""Tells a refusal, after which nothing was done, from an outage, after which anything may be."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.placement import NoWorkerError

log = logging.getLogger(__name__)
T = TypeVar("T")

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
def despite_refusal(step: str) -> Iterator[None]:
    """For a step that the operation can end without. An outage is still raised, to be retried."""
    try:
        yield
    except CaissonError as error:
        if is_outage(error):
            raise
        log.warning("step refused", extra={"step": step, "error": error.message})


async def once_a_worker_is_online(patience: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Just after a start, the first heartbeat has yet to arrive."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return await attempt()
        except NoWorkerError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(RETRY_SECONDS)
