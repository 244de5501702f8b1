"""Divides the VM's memory between the agent and the commands, and bounds the logs on its disk."""

from collections.abc import Mapping
from typing import NamedTuple

MIB = 1024 * 1024
# The hottest files, such as a shell's. Most came with the base, and so cost the host nothing.
KEPT_CACHE = 32 * MIB
_PAGE = 4096
# Firecracker makes a mapping of each block that it takes back, and a process may have 65,530.
MAX_REPORTED_BLOCKS = 32768
# Smaller blocks are seldom free for long.
_LEAST_ORDER, _LARGEST_ORDER = 4, 10


class Sizing(NamedTuple):
    command_memory_bytes: int
    tasks_per_command: int


class LogBounds(NamedTuple):
    each: int
    total: int


def bound_logs(disk_bytes: int) -> LogBounds:
    total = min(disk_bytes // 16, 256 * MIB)
    return LogBounds(min(total // 2, 32 * MIB), total)


def divide(available_bytes: int) -> Sizing:
    # For calls under way, output on its way to the disk, and the kernel's network buffers.
    reserve = min(max(available_bytes // 6, 8 * MIB), 48 * MIB)
    for_commands = available_bytes - reserve
    # A forked shell costs about half a MiB, so a fork bomb meets this limit before that of memory.
    return Sizing(for_commands, min(max(for_commands // MIB, 128), 16384))


def reporting_order(memory_bytes: int) -> int:
    """Of the smallest free block to report. The kernel's own 2 MiB would miss scattered ones."""
    pages = -(-memory_bytes // (_PAGE * MAX_REPORTED_BLOCKS))
    return min(max((pages - 1).bit_length(), _LEAST_ORDER), _LARGEST_ORDER)


def spare_cache(meminfo: Mapping[bytes, int]) -> int:
    """The bytes of the page cache that are on disk too, and that no process has mapped."""
    files = meminfo[b"Active(file):"] + meminfo[b"Inactive(file):"]
    # `Mapped` also counts locked and shared memory, which is on neither list.
    mapped = max(meminfo[b"Mapped:"] - meminfo[b"Shmem:"] - meminfo[b"Mlocked:"], 0)
    return max(files - mapped - meminfo[b"Dirty:"] - meminfo[b"Writeback:"] - KEPT_CACHE, 0)
