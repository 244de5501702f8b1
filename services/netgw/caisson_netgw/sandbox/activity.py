"""How long a sandbox has not used the network."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from caisson_lib.model.idle import REPLY_TIMEOUT_SECONDS


def idle_seconds(since_use: float, since_tunnelled: float, requests: int, tunnels: int) -> float:
    if requests or (tunnels and since_tunnelled < REPLY_TIMEOUT_SECONDS):
        return 0
    return min(since_use, since_tunnelled)


class NetworkActivity:
    def __init__(self, idle_so_far: float = 0) -> None:
        self._requests = 0
        self._tunnels = 0
        self._used_at = self._tunnelled_at = time.monotonic() - idle_so_far

    @property
    def idle_seconds(self) -> float:
        now = time.monotonic()
        silences = now - self._used_at, now - self._tunnelled_at
        return idle_seconds(*silences, self._requests, self._tunnels)

    @contextmanager
    def request(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._used_at = time.monotonic()

    @contextmanager
    def tunnel(self, *, upgraded: bool) -> Iterator[None]:
        """An `upgraded` one is within a request, which has had its answer."""
        self._requests -= upgraded
        self._tunnels += 1
        self.note_tunnelled()
        try:
            yield
        finally:
            self._requests += upgraded
            self._tunnels -= 1

    def note_tunnelled(self) -> None:
        self._tunnelled_at = time.monotonic()
