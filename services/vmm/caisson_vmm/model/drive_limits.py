"""How fast each of a VM's drives may be read and written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

# Of a limit: what an idle drive keeps while another is busy, and what an empty slot has.
_IDLE_SHARE, _EMPTY_SHARE = 1 / 16, 1 / 128


@dataclass(frozen=True)
class Rate:
    """For each second, of reads and writes together. As a limit, zero is none."""

    bytes: float = 0
    operations: float = 0

    def times(self, share: float) -> "Rate":
        return Rate(self.bytes * share, self.operations * share)


@dataclass(frozen=True)
class DriveLimit:
    # A VMM that has groups holds all of a group's drives to `total` together.
    group: str
    total: Rate
    # One that has none holds each drive to its share. A group's shares add up to 1.
    share: float


def busy_drives(used: Mapping[str, Rate], limit: Rate) -> set[str]:
    """Those that an idle drive's share would hold back, or nearly."""
    enough = limit.times(_IDLE_SHARE / 2)
    return {
        name
        for name, rate in used.items()
        if 0 < enough.bytes < rate.bytes or 0 < enough.operations < rate.operations
    }


def shares(
    drives: Sequence[str], in_use: Collection[str], busy: Collection[str]
) -> dict[str, float]:
    """The busy drives, or else all that are in use, divide what the others leave."""
    favoured = [name for name in in_use if name in busy] or in_use
    others = {
        name: _IDLE_SHARE if name in in_use else _EMPTY_SHARE
        for name in drives
        if name not in favoured
    }
    return others | dict.fromkeys(favoured, (1 - sum(others.values())) / len(favoured))
