"""Which sandboxes are paused when the worker's disk is short of space, and when they go on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

K = TypeVar("K")

# Less growth than this is ordinary work, however little is free.
NOTABLE_BYTES = 8 << 20
_MAX_BALLAST_BYTES = 256 << 20


@dataclass(frozen=True)
class Levels:
    """Of free space, in bytes."""

    reserve: int

    @property
    def ample(self) -> int:
        return self.reserve * 2

    @property
    def low(self) -> int:
        """Below this no writer runs, not even to be tidied or saved."""
        return self.reserve // 4

    @property
    def floor(self) -> int:
        """Below this no guest runs, since its next write might fail."""
        return self.reserve // 8

    @property
    def ballast(self) -> int:
        return min(self.reserve // 2, _MAX_BALLAST_BYTES)


class Use(NamedTuple):
    """Of the worker's disk, by one sandbox."""

    held: int
    # Since the reserve was last whole.
    growth: int


def at_fault(free: int, levels: Levels, uses: Mapping[K, Use]) -> set[K]:
    """The largest sandbox may not grow into the reserve, and any other may take half of it."""
    if free >= levels.reserve:
        return set()
    if free < levels.floor:
        return set(uses)
    largest = max([levels.reserve // 4, *(use.held for use in uses.values())])
    return {
        name
        for name, (held, growth) in uses.items()
        if growth >= NOTABLE_BYTES
        and (held >= largest or growth >= levels.reserve // 2 or free < levels.low)
    }


def may_go_on(free: int, levels: Levels, uses: Mapping[K, Use]) -> set[K]:
    """Not before `low`, so that a disk that hovers at the floor does not start and stop them."""
    if free < max(levels.low, NOTABLE_BYTES):
        return set()
    return set(uses) - at_fault(free, levels, uses)
