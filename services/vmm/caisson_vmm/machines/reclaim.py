"""Frees the parts of a guest's drives that only deleted files hold.

The guest lists its free extents and runs on, so it may take one into use at any moment. That does
no harm until it writes there. So each drive's file gets a modification time of its own before the
guest is asked, and holes are punched only while the CPUs are stopped and the file still has that
time. The guest keeps no state for this, so the vmm can die at any point.
"""

import asyncio
import itertools
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.guest.v1.agent_pb2 import ListFreeSpaceRequest, ListFreeSpaceResponse
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.host import layout
from caisson_vmm.host.served import backing
from caisson_vmm.serving.drives import discard, held_ranges

log = logging.getLogger(__name__)

Range = tuple[int, int]
# Each drive's file, and how to ask the guest about it.
Drives = dict[Path, ListFreeSpaceRequest]

# For less than this, a guest that runs is not disturbed.
WORTHWHILE_BYTES = 16 << 20
_MAX_EXTENTS = 1 << 18
_PIECE_BYTES = 32 << 20
# Seconds since 1970. No write leaves a time so early.
_STAMPS = range(1, 10**9)
_stamps = itertools.count(_STAMPS.start)


def extents_in(page: ListFreeSpaceResponse, start: int, size: int) -> list[Range]:
    """A guest that lies can harm only its own files, but it must not keep the vmm busy."""
    bounds = [start, *page.bounds, page.next or size, size]
    extents = list(zip(page.bounds[::2], page.bounds[1::2], strict=False))
    if len(page.bounds) % 2 or bounds != sorted(bounds) or 0 < page.next <= start:
        raise CaissonError(Reason.GUEST_FAULT, "The guest's list of free space is impossible.")
    return extents


def overlap(first: Iterable[Range], second: Iterable[Range]) -> Iterator[Range]:
    """Of two ascending series of ranges."""
    ones, others = iter(first), iter(second)
    one, other = next(ones, None), next(others, None)
    while one and other:
        if (start := max(one[0], other[0])) < (end := min(one[1], other[1])):
            yield start, end
        if one[1] < other[1]:
            one = next(ones, None)
        else:
            other = next(others, None)


def writable_drives(folder: Path, volumes: Sequence[AttachedVolume]) -> Drives:
    return {folder / layout.DISK: ListFreeSpaceRequest()} | {
        folder / layout.VOLUMES[slot]: ListFreeSpaceRequest(volume_path=volume.path, slot=slot)
        for slot, volume in enumerate(volumes)
        if not volume.read_only
    }


def is_written(drive: Path) -> bool:
    """Since it was last scanned."""
    return int(backing(drive).stat().st_mtime) not in _STAMPS


@dataclass(frozen=True)
class Reclaimable:
    """What a drive's file holds and its guest does not need."""

    drive: Path
    stamp: int
    ranges: Sequence[Range]

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)

    def is_current(self) -> bool:
        return backing(self.drive).stat().st_mtime == self.stamp


async def scan(agent: AgentClient, drives: Drives, limit: float, commit: bool) -> list[Reclaimable]:
    """Leaves out a drive that the guest does not report on, as an older agent does not."""
    found = []
    with suppress(TimeoutError):
        async with asyncio.timeout(limit):
            for drive, request in drives.items():
                request.commit = commit
                with suppress(CaissonError, OSError):
                    found.append(await _unused(agent, drive, request))
    return [unused for unused in found if unused.ranges]


async def _unused(agent: AgentClient, drive: Path, request: ListFreeSpaceRequest) -> Reclaimable:
    stamp, size = next(_stamps), backing(drive).stat().st_size
    os.utime(backing(drive), (stamp, stamp))
    free: list[Range] = []
    while len(free) < _MAX_EXTENTS:
        page = await agent.call(request)
        free += extents_in(page, request.start, size)
        if not page.next:
            break
        request.start, request.commit = page.next, False
    return Reclaimable(drive, stamp, await asyncio.to_thread(_held, drive, free))


def _held(drive: Path, ranges: Sequence[Range]) -> list[Range]:
    return list(overlap(ranges, held_ranges(drive)))


def punch_holes(found: Sequence[Reclaimable], seconds: float) -> int:
    """Only while the guest's CPUs are stopped. Gives the bytes that it freed in that time."""
    deadline, freed = time.monotonic() + seconds, 0
    for unused in filter(Reclaimable.is_current, found):
        try:
            for start, end in unused.ranges:
                for piece in range(start, end, _PIECE_BYTES):
                    discard(unused.drive, piece, length := min(_PIECE_BYTES, end - piece))
                    freed += length
                    if time.monotonic() > deadline:
                        return freed
        except OSError as error:
            log.warning("cannot free disk space", extra={"file": unused.drive, "error": error})
    return freed
