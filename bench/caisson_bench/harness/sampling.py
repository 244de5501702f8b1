"""Timing, and waiting for the installation to fall quiet between samples."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from caisson import Client
from caisson.records import Worker

T = TypeVar("T")

_SETTLE_SECONDS = 0.7
_TIMEOUT_SECONDS = 600


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Milliseconds taken, and the result."""
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1000, result


def percentile(samples: Sequence[float], rank: int) -> float:
    """By nearest rank, so it is always a sample."""
    return sorted(samples)[max(math.ceil(len(samples) * rank / 100), 1) - 1]


def _is_refilling(worker: Worker) -> bool:
    return any(pool.warm < pool.target for pool in worker.pools)


def settle(client: Client) -> None:
    """Waits until no pool is refilling, so that neither side of a ratio pays for that."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    time.sleep(_SETTLE_SECONDS)
    while any(map(_is_refilling, client.workers.list())):
        if time.monotonic() > deadline:
            raise RuntimeError("The warm pools do not fill. Delete some sandboxes, and try again.")
        time.sleep(_SETTLE_SECONDS)
