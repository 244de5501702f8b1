"""Remembers what failed lately, so that each connection need not find it out again."""

import time
from collections.abc import Hashable

_SECONDS = 300
_KEPT = 4096


class RecentFailures:
    def __init__(self) -> None:
        self._expiries: dict[Hashable, float] = {}

    def __contains__(self, key: Hashable) -> bool:
        return time.monotonic() < self._expiries.get(key, 0)

    def add(self, key: Hashable) -> None:
        self._expiries.pop(key, None)
        self._expiries[key] = time.monotonic() + _SECONDS
        if len(self._expiries) > _KEPT:
            del self._expiries[next(iter(self._expiries))]

    def discard(self, key: Hashable) -> None:
        self._expiries.pop(key, None)
