"""How much memory the VMs may have, how much of that is available, and what one of them uses."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from caisson_vmm.host.delegation import ROOT, parent_cgroups, unified

_PAGE = os.sysconf("SC_PAGE_SIZE")
_PHYSICAL = os.sysconf("SC_PHYS_PAGES") * _PAGE
# What the kernel cannot take back without swap. It has tmpfs in it.
_UNRECLAIMABLE = ("active_anon", "inactive_anon", "unevictable")


def _limits() -> Iterator[tuple[Path, int]]:
    """Of the unit or container that the VMs are in, and of the cgroups above that."""
    parent = parent_cgroups()[0]
    name = "memory.max" if unified() else "memory.limit_in_bytes"
    for cgroup in (each for each in (parent, *parent.parents) if each.is_relative_to(ROOT)):
        with suppress(FileNotFoundError, ValueError):  # No limit is written as "max".
            if (limit := int((cgroup / name).read_text())) < _PHYSICAL:
                yield cgroup, limit


def _counts(file: Path) -> dict[str, int]:
    lines = map(str.split, file.read_text().splitlines())
    return {name: int(count) for name, count, *_ in lines}


def memory_for_vms() -> int:
    """Bytes: the host's memory, or the tightest limit above the VMs."""
    return min([_PHYSICAL, *(limit for _, limit in _limits())])


def available_memory() -> int:
    """Bytes, with the page cache that the kernel can drop."""
    least = _counts(Path("/proc/meminfo"))["MemAvailable:"] << 10
    prefix = "" if unified() else "total_"
    for cgroup, limit in _limits():
        counts = _counts(cgroup / "memory.stat")
        least = min(least, limit - sum(counts[prefix + name] for name in _UNRECLAIMABLE))
    return least


def private_memory(pid: int) -> int:
    """Bytes that are resident, and are no file's. Zero for a process that has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
        return (int(resident) - int(shared)) * _PAGE
    return 0
