"""One sandbox's share of the event loop and of memory."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

MAX_CHUNK = 256 * 1024
MIN_WINDOW = 256 * 1024
_MIN_CHUNK = 16 * 1024
_MAX_WINDOW = 4 * 1024 * 1024
_CHUNK_BUDGET = 2 * 1024 * 1024
_WINDOW_BUDGET = 16 * 1024 * 1024
_TURNS_PER_PASS = 16


class Bucket:
    """A token bucket."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tokens = float(burst)
        self._filled = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._filled) * self._per_second)
        self._filled = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Share:
    """The more connections a sandbox opens, the less each gets. Its neighbours lose nothing."""

    def __init__(self) -> None:
        self.connections = 0
        self.streams = 0
        self._turns = 0
        self._waiting: deque[Callable[[], None]] = deque()

    @property
    def chunk(self) -> int:
        """How much to read from a socket at once."""
        return min(MAX_CHUNK, max(_MIN_CHUNK, _CHUNK_BUDGET // (self.connections or 1)))

    @property
    def window(self) -> int:
        """How much an HTTP/2 peer may send on one stream ahead of its reader."""
        return min(_MAX_WINDOW, max(MIN_WINDOW, _WINDOW_BUDGET // (self.streams or 1)))

    def take_turn(self, read: Callable[[], None]) -> None:
        """Runs a read now, or in a later pass of the loop if this one has had its fill."""
        if self._turns == _TURNS_PER_PASS:
            self._waiting.append(read)
            return
        if not self._turns:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._turns += 1
        read()

    def _next_pass(self) -> None:
        self._turns = 0
        for _ in range(min(len(self._waiting), _TURNS_PER_PASS)):
            self.take_turn(self._waiting.popleft())
