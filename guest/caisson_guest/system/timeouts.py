"""Timeouts that do not run while the sandbox sleeps. The interpreter uses this file too.

The monotonic clock cannot be trusted with that: it runs on while Firecracker is paused or a
worker has frozen its VMs, and on some hosts it jumps at a restore. So time is counted in short
ticks, and a tick that comes late counts for little more than was asked.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

TICK_SECONDS = 0.5
MAX_LATE_SECONDS = 0.25


def counted(asked: float, elapsed: float) -> float:
    return min(max(elapsed, asked), asked + MAX_LATE_SECONDS)


class Timer:
    """With `None` for seconds, it never expires."""

    def __init__(
        self,
        seconds: float | None,
        expire: Callable[[], None],
        awake: Callable[[], bool] = lambda: True,
    ) -> None:
        self.remaining = seconds
        self._expire = expire
        self._awake = awake
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None
        if seconds is not None:
            self._wait(seconds)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()

    def _wait(self, remaining: float) -> None:
        asked = min(remaining, TICK_SECONDS) if self._awake() else TICK_SECONDS
        self._handle = self._loop.call_later(asked, self._tick, remaining, asked, self._loop.time())

    def _tick(self, remaining: float, asked: float, began: float) -> None:
        if self._awake():
            remaining -= counted(asked, self._loop.time() - began)
        self.remaining = max(remaining, 0)
        if remaining > 0:
            self._wait(remaining)
        else:
            self._expire()


@asynccontextmanager
async def timeout(seconds: float | None) -> AsyncIterator[Timer]:
    """Like `asyncio.timeout`."""
    async with asyncio.timeout(None) as scope:
        timer = Timer(seconds, lambda: scope.reschedule(0))
        try:
            yield timer
        finally:
            timer.cancel()
