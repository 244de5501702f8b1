"""Timing, and waiting for the installation to fall quiet between samples."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from caisson import Client

T = TypeVar("T")

_SETTLE_SECONDS = 0.7
_PATIENCE_SECONDS = 600


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Milliseconds taken, and the result."""
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1000, result


def percentile(samples: Sequence[float], rank: int) -> float:
    """By nearest rank, so it is always a sample."""
    return sorted(samples)[max(math.ceil(len(samples) * rank / 100), 1) - 1]


def settle(client: Client) -> None:
    """Waits until no pool is refilling, so that neither side of a ratio pays for that."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    time.sleep(_SETTLE_SECONDS)
    while any(p.warm < p.target for worker in client.workers.list() for p in worker.pools):
        if time.monotonic() > deadline:
            raise RuntimeError("The warm pools do not fill. Delete some sandboxes, and try again.")
        time.sleep(_SETTLE_SECONDS)
