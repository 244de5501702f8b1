"""Until when a worker's sandboxes may act. The vmm writes it, and netgw obeys it too.

It is a file, so that it lapses also when the vmm is dead. It counts from the host's boot, so
that no change of the clock can lengthen it.
"""

import time
from contextlib import suppress

from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseFile:
    def __init__(self, home: Home) -> None:
        self._path = home.runtime / "lease"
        self._until = 0.0

    def holds(self) -> bool:
        """Reads the file only once what was last read has run out."""
        if uptime() >= self._until:
            self.read()
        return uptime() < self._until

    def read(self) -> float:
        """When it lapses."""
        with suppress(OSError, ValueError):
            self._until = float(self._path.read_text())
        return self._until

    def extend(self, until: float) -> None:
        self._until = until
        write_atomically(self._path, str(until).encode(), durable=False)
