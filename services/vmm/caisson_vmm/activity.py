"""How long a machine has been idle."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    def __init__(self) -> None:
        self._calls = 0
        self._last = time.monotonic()
        # Assumed until the agent says otherwise, since a restored guest may be in mid-command.
        self.has_processes = True

    @contextmanager
    def call(self, starts_process: bool) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self.has_processes |= starts_process
            self.touch()

    def touch(self) -> None:
        self._last = time.monotonic()

    def report(self, has_processes: bool, asked_at: float) -> None:
        """Takes the agent's answer, unless a call has since made it stale."""
        if has_processes:
            self.has_processes = True
            self.touch()
        elif asked_at >= self._last:
            self.has_processes = False

    def idle_seconds(self, running: bool) -> float:
        if running and (self._calls or self.has_processes):
            return 0
        return time.monotonic() - self._last
