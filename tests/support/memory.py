"""Searches a process's memory."""

from pathlib import Path

_BLOCK = 16 << 20


def in_memory(pid, needles):
    """Those that are anywhere in a process, which for a VMM takes in all of its guest's memory."""
    found, overlap = set(), max(map(len, needles))
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, access, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            for offset in range(start, end, _BLOCK) if access.startswith("rw") else ():
                memory.seek(offset)
                block = memory.read(min(_BLOCK + overlap, end - offset))
                found |= {needle for needle in needles if needle in block}
    return found
