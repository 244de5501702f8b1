"""The memory that a VMM shares with no other process."""

import re
from pathlib import Path

from caisson_lib.settings import Settings
from caisson_vmm.host import layout, served
from caisson_vmm.model.pages import byte_count, union
from caisson_vmm.store.delta import data_pages
from caisson_vmm.store.pieces import pages_of


def machine_folder(settings: Settings, sandbox_id: str) -> Path:
    return layout.machines_folder(settings.home) / sandbox_id


def pid_in(folder: Path) -> int:
    return int((folder / "pid").read_text())


def content_bytes(file: Path) -> int:
    """Without its holes."""
    pages = data_pages(served.backing(file))
    if folder := served.folder_of(file):
        record = served.read_record(folder)
        pages = union(pages, pages_of([*record.content.segments, *record.base.segments]))
    return byte_count(pages)


def anonymous_bytes(folder: Path, pid: int) -> tuple[int, int]:
    """What it has written in the guest's memory, and all the rest."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    inode = str((folder / layout.MEMORY).stat().st_ino)
    mappings = re.findall(r"^\w+-\w+ \S+ \w+ \S+ (\d+).*?^Anonymous: +(\d+)", smaps, re.M | re.S)
    guest = sum(int(kib) for mapped, kib in mappings if mapped == inode)
    return guest << 10, sum(int(kib) for _, kib in mappings) - guest << 10
