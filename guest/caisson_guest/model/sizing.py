"""Divides the VM's memory between the agent and the commands, and bounds the logs on its disk."""

from typing import NamedTuple

MIB = 1024 * 1024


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
