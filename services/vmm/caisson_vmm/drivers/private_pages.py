"""Finds the pages that a process has changed in its private mapping of a file."""

import os
import re
from pathlib import Path

from caisson_vmm.drivers.driver import DriverError
from caisson_vmm.store.pages import PAGE

_ENTRY = 8
_STEP = 1 << 30
# By the top byte of a pagemap entry: present (bit 63) or swapped (62), and not the file's (61).
_PRIVATE = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


def find_mapping(pid: int, file: Path, size: int) -> int:
    """The address at which the process has mapped the file."""
    inode = str(file.stat().st_ino)
    for line in Path(f"/proc/{pid}/maps").read_bytes().decode(errors="replace").splitlines():
        span, mode, offset, _, mapped, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        same = mapped == inode and name[0].endswith(f"/{file.name}")
        if same and mode == "rw-p" and int(offset, 16) == 0 and end - start == size:
            return start
    raise DriverError("the VMM has not mapped the guest's memory")


def private_ranges(pid: int, address: int, size: int) -> list[tuple[int, int]]:
    ranges = []
    with open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
        for start in range(0, size, _STEP):
            length = min(_STEP, size - start) // PAGE * _ENTRY
            entries = os.pread(pagemap.fileno(), length, (address + start) // PAGE * _ENTRY)
            if len(entries) != length:
                raise DriverError("the VMM has ended")
            for run in re.finditer(b"\1+", entries[_ENTRY - 1 :: _ENTRY].translate(_PRIVATE)):
                ranges.append((start + run.start() * PAGE, start + run.end() * PAGE))
    return ranges
