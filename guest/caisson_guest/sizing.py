"""Divides the VM's memory between the agent and the commands."""

from typing import NamedTuple

MIB = 1024 * 1024


class Sizing(NamedTuple):
    output_bytes: int
    command_memory_bytes: int
    tasks_per_command: int


def divide(available_bytes: int) -> Sizing:
    output = min(max(available_bytes // 20, 4 * MIB), 128 * MIB)
    # The rest of the reserve is for calls under way and the kernel's network buffers.
    reserve = output + min(available_bytes // 8, 24 * MIB)
    for_commands = available_bytes - reserve
    # A forked shell costs about half a MiB, so a fork bomb meets this limit before that of memory.
    return Sizing(output, for_commands, min(max(for_commands // MIB, 128), 16384))
