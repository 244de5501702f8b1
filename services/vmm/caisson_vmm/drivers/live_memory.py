"""Corrects a file of changed pages from the memory of the process that holds them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from caisson_vmm.drivers.driver import DriverError

_STEP = 1 << 18


@dataclass(frozen=True)
class Region:
    """Bytes `start` to `end` of a file, mapped at `address`."""

    start: int
    end: int
    address: int


def mapped_regions(pid: int, file: Path) -> list[Region]:
    """Where the process has mapped the file. Together the regions cover all of it, once."""
    status = file.stat()
    regions = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().decode(errors="replace").splitlines():
        span, mode, offset, _, inode, *name = line.split(maxsplit=5)
        if inode == str(status.st_ino) and mode == "rw-p" and name[0].endswith(f"/{file.name}"):
            low, high = (int(address, 16) for address in span.split("-"))
            regions.append(Region(int(offset, 16), int(offset, 16) + high - low, low))
    regions.sort(key=lambda region: region.start)
    if [0, *(each.end for each in regions)] != [*(each.start for each in regions), status.st_size]:
        raise DriverError("the VMM has not mapped the guest's memory")
    return regions


def pieces(
    ranges: Sequence[tuple[int, int]], regions: Sequence[Region], step: int = _STEP
) -> Iterator[Region]:
    """Cuts ranges of the file into parts of at most `step` bytes, each within one region."""
    for region in regions:
        for start, end in ranges:
            end = min(end, region.end)
            for offset in range(max(start, region.start), end, step):
                yield Region(
                    offset, min(offset + step, end), region.address + offset - region.start
                )


def correct(changes: Path, ranges: Sequence[tuple[int, int]], pid: int, mapped: Path) -> None:
    """Makes these ranges of `changes` equal to what the process sees in its mapping of a file."""
    try:
        regions = mapped_regions(pid, mapped)
        memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        raise DriverError("the VMM has ended") from None
    with open(memory, "rb", 0), open(changes, "r+b") as file:
        for piece in pieces(ranges, regions):
            length = piece.end - piece.start
            live = os.pread(memory, length, piece.address)
            if len(live) != length:
                raise DriverError("the VMM has ended")
            if live != os.pread(file.fileno(), length, piece.start):
                file.seek(piece.start)
                file.write(live)
