"""What a machine's drive holds, and what has changed on it. Functions block.

A plain drive has no marks. Builds write to such drives, and so do VMs of earlier releases.
"""

import os
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import StoredFile
from caisson_vmm.host import served
from caisson_vmm.host.sparse import data_ranges, punch
from caisson_vmm.model.pages import (
    PAGE,
    Pages,
    byte_count,
    common,
    pages_in,
    ranges_of,
    union,
    without,
)
from caisson_vmm.store.delta import Delta, Patch, data_pages
from caisson_vmm.store.pieces import pages_of

# Reading fewer bytes than this costs less than finding the holes among them.
_FEW_BYTES = 32 << 20


def allocated_bytes(drive: Path) -> int:
    return served.backing(drive).stat().st_blocks * 512


def written_bytes(drive: Path) -> int:
    """By the pager."""
    folder = served.folder_of(drive)
    return int.from_bytes((folder / served.WRITTEN).read_bytes(), "little") if folder else 0


def traffic(drive: Path) -> tuple[int, int] | None:
    """The bytes and requests that the pager has served since it started. None for a plain drive."""
    if not (folder := served.folder_of(drive)):
        return None
    try:
        counts = (folder / served.TRAFFIC).read_bytes()
    except FileNotFoundError:
        counts = b""
    return int.from_bytes(counts[:8], "little"), int.from_bytes(counts[8:], "little")


def changed_bytes(drive: Path) -> int:
    """Since `take_changes`."""
    folder = served.folder_of(drive)
    if not folder:
        return allocated_bytes(drive)
    return byte_count(served.read_marks(folder / served.CHANGED))


def held_ranges(drive: Path) -> list[tuple[int, int]]:
    """The (start, end) of each part that is not a hole, in order."""
    if not (folder := served.folder_of(drive)):
        with open(drive, "rb", 0) as file:
            return list(data_ranges(file.fileno()))
    stored = without(pages_of(served.read_record(folder).content.segments), _own(folder))
    return list(ranges_of(union(stored, data_pages(folder / served.DATA))))


def discard(drive: Path, start: int, length: int) -> None:
    """Of the whole pages in that range. Only while nothing writes to the drive."""
    start, end = -(-start // PAGE) * PAGE, (start + length) // PAGE * PAGE
    if start >= end:
        return
    with open(served.backing(drive), "r+b", 0) as file:
        punch(file.fileno(), start, end - start)
    if folder := served.folder_of(drive):
        for name in (served.own_name(), served.CHANGED):
            served.write_marks(folder / name, pages_in([(start, end)]), b"\1")


def take_changes(drive: Path, parent: StoredFile | None, running: bool) -> Delta:
    """`parent` is what was stored from the last call's result.

    A `running` guest may write while the delta is read. The next call then has those pages again.
    """
    if not (folder := served.folder_of(drive)):
        return Delta.of_file(drive)
    data, marks = folder / served.DATA, folder / served.CHANGED
    changed, size = served.read_marks(marks), data.stat().st_size
    if running:
        served.write_marks(marks, changed, b"\0")
    else:
        os.truncate(marks, 0)
    if parent is not None:
        few = byte_count(changed) < _FEW_BYTES
        to_read = changed if few else common(changed, data_pages(data))
        return Delta(size, [Patch(data, to_read)], parent=parent, cleared=changed)
    lower, own = served.read_record(folder).content, _own(folder)
    to_read = without(data_pages(data), without(pages_of(lower.segments), own))
    return Delta(size, [Patch(data, to_read)], parent=lower, cleared=own)


def _own(folder: Path) -> Pages:
    return served.read_marks(folder / served.own_name())
