"""Frees the page cache and zeroes freed memory, so that the host holds and stores less."""

import mmap
import os
import time
from contextlib import suppress
from pathlib import Path

from caisson_guest.model import sizing
from caisson_guest.model.sizing import MIB
from caisson_guest.rpc.calls import Methods
from caisson_guest.rpc.threads import in_thread
from caisson_guest.services import usage
from caisson_guest.system import balloon, linux
from caisson_proto.guest.v1 import agent_pb2 as pb

_SERVICE = "caisson.guest.v1.AgentService"
_CGROUPS = Path("/sys/fs/cgroup")
_LEAST_TO_ZERO = 8 * MIB
_MEMORY_LEFT = 4 * MIB
_PIECE = 2 * MIB
_MADV_POPULATE_WRITE = 23
# The kernel reports free pages in passes 2 s apart.
_REPORTED_SECONDS = 6


class _Peaks:
    """How far the cgroups' use has fallen from its highest since a restart."""

    def __init__(self) -> None:
        # A write to `memory.peak` starts it again, but only for the descriptor that wrote.
        self._descriptors: dict[Path, int] = {}

    def freed(self) -> int:
        return sum(
            int(os.pread(peak, 32, 0)) - int(path.with_name("memory.current").read_text())
            for path, peak in self._opened()
        )

    def restart(self) -> None:
        for _, peak in self._opened():
            os.write(peak, b"0")

    def _opened(self) -> list[tuple[Path, int]]:
        paths = list(_CGROUPS.glob("*/memory.peak"))
        for path in set(paths) - self._descriptors.keys():
            self._descriptors[path] = os.open(path, os.O_RDWR)
        return [(path, self._descriptors[path]) for path in paths]


class Memory:
    """Root in the guest can unmount /proc and /sys, so no failure here is an error."""

    def __init__(self) -> None:
        self._older, self._newer = _Peaks(), _Peaks()
        self._restarted_at = time.monotonic()

    def methods(self) -> Methods:
        return {
            f"{_SERVICE}.ZeroFreedMemory": in_thread(pb.ZeroFreedMemoryRequest, self._zero),
            f"{_SERVICE}.DropCache": in_thread(pb.DropCacheRequest, _drop_cache),
        }

    def forget_released(self) -> None:
        """Call it regularly. To zero what the host has taken back would only take it again."""
        if time.monotonic() - self._restarted_at >= _REPORTED_SECONDS:
            self._restarted_at = time.monotonic()
            with suppress(OSError):
                if balloon.reports_free_pages():
                    self._older.restart()
                    self._older, self._newer = self._newer, self._older

    def _zero(self, _: pb.ZeroFreedMemoryRequest) -> pb.ZeroFreedMemoryResponse:
        """Freed pages keep their content, such as a deleted file's, and a snapshot would store it.

        The kernel zeroes the pages that it gives out, and gives out the last freed first.
        """
        with suppress(OSError):
            if (freed := self._older.freed()) >= _LEAST_TO_ZERO:
                memory = linux.meminfo()
                spare = min(memory[b"MemFree:"], memory[b"MemAvailable:"]) - _MEMORY_LEFT
                if (size := min(freed + freed // 8, spare)) > 0:
                    _take_and_free(size)
                self._older.restart()
                self._newer.restart()
        return pb.ZeroFreedMemoryResponse()


def _take_and_free(size: int) -> None:
    """The kernel can take each piece back, so nothing is killed if a report holds the rest."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        for start in range(0, size, _PIECE):
            memory.madvise(_MADV_POPULATE_WRITE, start, _PIECE)
            memory.madvise(mmap.MADV_FREE, start, _PIECE)


def _drop_cache(request: pb.DropCacheRequest) -> pb.DropCacheResponse:
    """Unlike `drop_caches`, reclaim takes the coldest pages first. It never kills a process."""
    dropped = 0
    with suppress(OSError), usage.not_counted():
        before = sizing.spare_cache(linux.meminfo())
        if size := min(before, request.max_bytes):
            # It fails if it found less than that.
            with suppress(BlockingIOError):
                (_CGROUPS / "memory.reclaim").write_text(f"{size} swappiness=0")
            dropped = max(before - sizing.spare_cache(linux.meminfo()), 0)
    return pb.DropCacheResponse(dropped_bytes=dropped)
