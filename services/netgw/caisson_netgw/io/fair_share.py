"""One sandbox's share of the event loop, of memory and of sockets.

All sandboxes are served by one loop. Each has a quantum of time in every pass of it, and pays off
what it overdraws by sitting out later passes. A pass with nothing to do takes microseconds, so this
slows a sandbox only while others want the time.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_CHUNK = 256 * 1024
# What a host sends costs less to take apart than what a guest does, at its worst.
MAX_DOWNLOAD_CHUNK = 2 * MAX_CHUNK
MIN_WINDOW = 256 * 1024
_MIN_CHUNK = 16 * 1024
_MAX_WINDOW = 4 * 1024 * 1024
_CHUNK_BUDGET = 2 * 1024 * 1024
_WINDOW_BUDGET = 16 * 1024 * 1024
_QUANTUM_SECONDS = 0.005
_WOKEN_PER_PASS = 32


class FairShare:
    """The more connections a sandbox opens, the less each gets. Its neighbours lose nothing."""

    def __init__(self) -> None:
        # The guest's connections, and its HTTP/2 streams.
        self.connections = 0
        self.streams = 0
        # On both sides of the gateway.
        self.sockets = 0
        # Responses that may each hold megabytes while they are decompressed.
        self.large_buffers = 0
        self.overdrawn = False
        self._spent = 0.0
        self._pass_due = False
        self._waiting: deque[Callable[[], None]] = deque()

    @property
    def load(self) -> int:
        return self.connections + self.streams

    @property
    def chunk(self) -> int:
        """How much to read from a socket at once."""
        return min(MAX_CHUNK, self.download_chunk)

    @property
    def download_chunk(self) -> int:
        """The same, from a host."""
        return min(MAX_DOWNLOAD_CHUNK, max(_MIN_CHUNK, _CHUNK_BUDGET // (self.load or 1)))

    @property
    def window(self) -> int:
        """How much an HTTP/2 peer may send on one stream ahead of its reader."""
        return min(_MAX_WINDOW, max(MIN_WINDOW, _WINDOW_BUDGET // (self.streams or 1)))

    def take_turn(self, work: Callable[[], None]) -> None:
        """Runs a callback now, or in a later pass."""
        if self.overdrawn:
            self._waiting.append(work)
        else:
            start = time.perf_counter()
            work()
            self.charge(start)

    def metered(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """For a task, each of whose steps is to wait its turn."""
        return _Metered(self, work)

    def next_turn(self) -> "asyncio.Future[None]":
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(lambda: None if turn.done() else turn.set_result(None))
        return turn

    def charge(self, start: float) -> None:
        self._spent += time.perf_counter() - start
        self.overdrawn = self._spent > _QUANTUM_SECONDS
        if not self._pass_due:
            self._pass_due = True
            asyncio.get_running_loop().call_soon(self._next_pass)

    def _next_pass(self) -> None:
        self._spent = max(0, self._spent - _QUANTUM_SECONDS)
        self.overdrawn = self._spent > _QUANTUM_SECONDS
        for _ in range(_WOKEN_PER_PASS):
            if self._waiting and not self.overdrawn:
                self.take_turn(self._waiting.popleft())
        self._pass_due = self.overdrawn or bool(self._waiting)
        if self._pass_due:
            asyncio.get_running_loop().call_soon(self._next_pass)


class _Metered(Coroutine[Any, Any, T], Generic[T]):
    """A task resumes its coroutine with `send(None)`, so that can as well be done later."""

    def __init__(self, share: FairShare, work: Coroutine[Any, Any, T]) -> None:
        self._share = share
        self._work = work

    def send(self, value: None) -> Any:
        share = self._share
        if share.overdrawn:
            return next(share.next_turn().__await__())
        start = time.perf_counter()
        try:
            return self._work.send(value)
        finally:
            share.charge(start)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._work.__await__()
