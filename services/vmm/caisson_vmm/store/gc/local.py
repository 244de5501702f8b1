"""What calls under way keep from a folder's sweep, so that neither waits for the other.

A name is an object's id, or a chunk's digest in hex.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Hold:
    names: set[str] = field(default_factory=set)


class Holds:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Hold] = set()
        # During a sweep, every name that has been held since it began.
        self._spared: set[str] | None = None
        self._one_sweep = threading.Lock()

    @contextmanager
    def hold(self) -> Iterator[Hold]:
        hold = Hold()
        with self._lock:
            self._open.add(hold)
        try:
            yield hold
        finally:
            with self._lock:
                self._open.remove(hold)

    def add(self, names: Collection[str], hold: Hold | None = None) -> None:
        """To one hold, or to all that are open. Call it before looking whether a name is stored."""
        with self._lock:
            for each in [hold] if hold else self._open:
                each.names.update(names)
            if self._spared is not None:
                self._spared.update(names)

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        with self._one_sweep:
            with self._lock:
                self._spared = {name for hold in self._open for name in hold.names}
            try:
                yield
            finally:
                self._spared = None

    def unless_held(self, name: str, remove: Callable[[], None]) -> bool:
        """For the sweep. False if the name was spared."""
        with self._lock:
            assert self._spared is not None
            if name in self._spared:
                return False
            remove()
            return True
