"""Finds the pages that a process has changed in its private mapping of a file.

A page that the balloon has released is not among them. It is saved as the file has it, even where
the VMM would now give zeros: the guest has freed it, and writes to it before any other use.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from caisson_vmm.drivers.base import DriverError
from caisson_vmm.host import served
from caisson_vmm.model.pages import PAGE, pages_in
from caisson_vmm.store.delta import Patch

_REGIONS = "regions"
_ENTRY = 8
_STEP = 1 << 30
# By the top byte of a pagemap entry: present (bit 63) or swapped (62), and not the file's (61).
_PRIVATE = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


@dataclass(frozen=True)
class _Region:
    """Bytes `start` to `end` of a file, each mapped at `origin` plus its offset."""

    start: int
    end: int
    origin: int


def record_regions(pid: int, file: Path) -> None:
    """Before the guest runs, for a VMM that maps anonymous memory over the pages that it releases.

    Its mappings then no longer show where the memory is, and a guest decides how many there are.
    """
    with _process_errors():
        regions = _mapped_regions(pid, file)
    file.with_name(_REGIONS).write_text(json.dumps([astuple(region) for region in regions]))


def changed_pages(pid: int, file: Path) -> list[Patch]:
    """Blocks. The pages are read from the process itself, so it must stay paused until then."""
    memory, recorded = Path(f"/proc/{pid}/mem"), file.with_name(_REGIONS)
    with _process_errors():
        if recorded.exists():
            regions = [_Region(*fields) for fields in json.loads(recorded.read_text())]
        else:
            regions = _mapped_regions(pid, file)
        return [Patch(memory, pages_in(_private_ranges(pid, r)), r.origin) for r in regions]


@contextmanager
def _process_errors() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        raise DriverError("the VMM has ended") from None


def _mapped_regions(pid: int, file: Path) -> list[_Region]:
    """Together they cover the file once. Firecracker maps more than 3 GiB in two parts."""
    status, file_id = served.backing(file).stat(), served.id_of(file)
    number, ending = file_id or str(status.st_ino), f"/{file_id or file.name}"
    regions = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().decode(errors="replace").splitlines():
        span, mode, offset, _, inode, *name = line.split(maxsplit=5)
        if inode == number and mode == "rw-p" and name[0].endswith(ending):
            low, high = (int(address, 16) for address in span.split("-"))
            start = int(offset, 16)
            regions.append(_Region(start, start + high - low, low - start))
    regions.sort(key=lambda region: region.start)
    if [0, *(each.end for each in regions)] != [*(each.start for each in regions), status.st_size]:
        raise DriverError("the VMM has not mapped the guest's memory")
    return regions


def _private_ranges(pid: int, region: _Region) -> list[tuple[int, int]]:
    ranges = []
    with open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
        for start in range(region.start, region.end, _STEP):
            length = min(_STEP, region.end - start) // PAGE * _ENTRY
            entries = os.pread(pagemap.fileno(), length, (region.origin + start) // PAGE * _ENTRY)
            if len(entries) != length:
                raise DriverError("the VMM has ended")
            for run in re.finditer(b"\1+", entries[_ENTRY - 1 :: _ENTRY].translate(_PRIVATE)):
                ranges.append((start + run.start() * PAGE, start + run.end() * PAGE))
    return ranges
