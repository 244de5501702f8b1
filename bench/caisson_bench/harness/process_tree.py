"""A process together with its descendants."""

import re
from contextlib import suppress
from pathlib import Path


def family(pid: int) -> list[int]:
    """Itself, its children, and then theirs."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = stat.read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(stat.parent.name))
    found = [pid]
    for each in found:
        found += children.get(each, [])
    return found


def proportional_bytes(pid: int) -> int:
    """The family's memory that no file backs, with each page that they share counted once."""
    total = 0
    for each in family(pid):
        with suppress(OSError):
            memory = Path(f"/proc/{each}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"^Pss_Anon: +(\d+) kB", memory, re.MULTILINE)))
    return total * 1024
