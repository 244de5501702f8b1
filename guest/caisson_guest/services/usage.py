"""The VM's use of CPU, memory and disk."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from caisson_guest.services.processes import cgroups
from caisson_guest.system import linux
from caisson_proto.guest.v1.agent_pb2 import PingResponse

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_uncounted_ticks = 0


@contextmanager
def not_counted() -> Iterator[None]:
    """For a thread's work that must not make an idle sandbox look busy."""
    global _uncounted_ticks
    began = time.thread_time()
    try:
        yield
    finally:
        _uncounted_ticks += round((time.thread_time() - began) * _TICKS_PER_SECOND)


def _cpu_ticks() -> tuple[int, int]:
    """Busy and in all. The columns after steal are counted in user and nice already."""
    with open("/proc/stat", "rb") as file:
        ticks = [int(word) for word in file.readline().split()[1:9]]
    idle, iowait = ticks[3:5]
    return sum(ticks) - idle - iowait - _uncounted_ticks, sum(ticks)


class CommandsUsage:
    """What commands have done since it was last read. The agent's own work is not in it."""

    def __init__(self) -> None:
        self._cpu = self._kills = self._began = 0

    def restart(self) -> None:
        self._cpu, self._began = cgroups.cpu_microseconds(), time.monotonic_ns() // 1000

    def cpu_permille(self) -> int:
        """Of one CPU."""
        cpu, began = self._cpu, self._began
        self.restart()
        return min(max(0, 1000 * (self._cpu - cpu) // max(self._began - began, 1)), 2**32 - 1)

    def memory_kills(self) -> int:
        before, self._kills = self._kills, cgroups.read_count("/proc/vmstat", b"oom_kill")
        return max(0, self._kills - before)


class Usage:
    def __init__(self) -> None:
        self._ticks = (0, 0)

    def restart(self) -> None:
        self._ticks = _cpu_ticks()

    def read(self) -> PingResponse:
        before, self._ticks = self._ticks, _cpu_ticks()
        busy, total = (now - then for now, then in zip(self._ticks, before, strict=True))
        memory = linux.meminfo()
        disk = os.statvfs("/")
        return PingResponse(
            cpu_permille=max(0, 1000 * busy // max(total, 1)),
            memory_used_bytes=max(0, memory[b"MemTotal:"] - memory[b"MemAvailable:"]),
            memory_cached_bytes=memory[b"Cached:"],
            memory_total_bytes=memory[b"MemTotal:"],
            disk_used_bytes=(disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            disk_total_bytes=disk.f_blocks * disk.f_frsize,
        )
