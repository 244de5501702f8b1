"""Which sandboxes are paused when the worker's disk is short of space, and when they resume."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

K = TypeVar("K")

# Less growth than this is ordinary work, however little is free.
NOTABLE_BYTES = 8 << 20
_MAX_BALLAST_BYTES = 256 << 20


@dataclass(frozen=True)
class Watermarks:
    """Of free space, in bytes."""

    reserve: int

    @property
    def ample(self) -> int:
        return self.reserve * 2

    @property
    def low(self) -> int:
        """Below this no writer runs, not even for a cleanup or a save."""
        return self.reserve // 4

    @property
    def floor(self) -> int:
        """Below this no guest runs, since its next write might fail."""
        return self.reserve // 8

    @property
    def ballast(self) -> int:
        return min(self.reserve // 2, _MAX_BALLAST_BYTES)


class DiskUse(NamedTuple):
    """Of the worker's disk, by one sandbox."""

    held: int
    # Since the reserve was last free.
    growth: int


def must_pause(free: int, watermarks: Watermarks, uses: Mapping[K, DiskUse]) -> set[K]:
    """The largest sandbox may not grow into the reserve, and any other may take half of it."""
    if free >= watermarks.reserve:
        return set()
    if free < watermarks.floor:
        return set(uses)
    largest = max([watermarks.reserve // 4, *(use.held for use in uses.values())])
    return {
        name
        for name, (held, growth) in uses.items()
        if growth >= NOTABLE_BYTES
        and (held >= largest or growth >= watermarks.reserve // 2 or free < watermarks.low)
    }


def may_resume(free: int, watermarks: Watermarks, uses: Mapping[K, DiskUse]) -> set[K]:
    """Not before `low`, so that a disk that hovers at the floor does not start and stop them."""
    if free < max(watermarks.low, NOTABLE_BYTES):
        return set()
    return set(uses) - must_pause(free, watermarks, uses)
