"""Keeps sandboxes, whose disks are sparse, from filling the worker's disk or meeting a full one.

It frees what deleted files hold, pauses the sandboxes that `disk_policy` names, and resumes
them. It never ends one.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.host import layout
from caisson_vmm.host.disk_budget import Ballast
from caisson_vmm.host.sparse import has_reflinks
from caisson_vmm.images.programs import run
from caisson_vmm.machines import reclaim
from caisson_vmm.machines.control import PAUSED, RUNNING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.disk_policy import NOTABLE_BYTES, DiskUse, Watermarks, may_resume, must_pause
from caisson_vmm.serving.drives import allocated_bytes, written_bytes

log = logging.getLogger(__name__)

# Firecracker passes a full disk on to its guest, so it must be stopped before it next writes.
WATCH_SECONDS = 0.025
_SCAN_SECONDS = 10
_URGENT_SCAN_SECONDS = 2
# After so many scans that a write has overtaken, the guest's commands are stopped for one.
_MAX_MISSES = 6
_BYTES_IN_A_STEP = 2 << 30


@dataclass
class _Tracking:
    # Its size when the reserve was last free, so that a slow writer is caught too.
    baseline: int
    committed: int
    # It has been asked for its deleted files since it was paused.
    asked: bool = False
    misses: int = 0
    scanned_at: float = field(default_factory=time.monotonic)


def _allocated(machine: Machine) -> int:
    """With its read-only volumes, which root in the guest can mount for writing."""
    with suppress(FileNotFoundError):
        return sum(allocated_bytes(machine.folder / name) for name in layout.WRITABLE)
    return 0


def _written(machine: Machine) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        words = Path(f"/proc/{machine.jail.pid}/io").read_text().split()
        by_pager = sum(written_bytes(machine.folder / name) for name in layout.WRITABLE)
        return (
            int(words[words.index("write_bytes:") + 1]) + by_pager - machine.control.reclaimed_bytes
        )
    return 0


class DiskGuard:
    def __init__(
        self, machines: MachineManager, tasks: Tasks, folder: Path, settings: VmmSettings
    ) -> None:
        self._machines = machines
        self._tasks = tasks
        self._folder = folder
        self._watermarks = Watermarks(settings.disk_reserve_mib << 20)
        self._ballast = Ballast(folder, self._watermarks.ballast)
        self._tracked: dict[Machine, _Tracking] = {}
        self._jobs: dict[tuple[Machine, str], asyncio.Task[None]] = {}
        # With reflinks, a write over shared data takes space and leaves the file's size as it was.
        self._copies_on_write = False
        with suppress(OSError):
            self._copies_on_write = has_reflinks(folder)
        self._size_of = _written if self._copies_on_write else _allocated
        # How far the file system's own count may be behind.
        self._unseen_limit = 0
        self._released = 0
        self._free_at_commit = shutil.disk_usage(folder).free

    def close(self) -> None:
        self._ballast.release()

    async def watch(self) -> None:
        """Waits for nothing, so that no slow guest or disk can hold it up."""
        if shutil.disk_usage(self._folder).free >= self._watermarks.reserve + self._unseen_limit:
            return
        if (free := self._free()) >= self._watermarks.reserve:
            return
        uses = {machine: self._use(machine) for machine in self._live()}
        for machine in must_pause(free, self._watermarks, uses):
            if machine.control.cpus_run and not machine.control.waits_for_disk:
                log.warning("pausing for disk space", extra={"sandbox": machine.id, "free": free})
                machine.control.wait_for_disk()
        for machine in uses:
            if machine.control.must_halt:
                self._start(machine, machine.control.halt)
        if free < self._watermarks.low:
            self._released += self._ballast.release()

    async def step(self) -> None:
        live = self._live()
        self._tracked = {machine: self._tracking(machine) for machine in live}
        sizes = {machine: self._size_of(machine) for machine in live}
        if self._copies_on_write:
            await self._commit_if_it_matters(sizes)
        free = self._free()
        for machine, size in sizes.items():
            tracking = self._tracking(machine)
            if free >= self._watermarks.reserve or size < tracking.baseline:
                tracking.baseline = size
        waiting = any(machine.control.waits_for_disk for machine in live)
        uses = {machine: self._use(machine) for machine in live} if waiting else {}
        cleared = may_resume(free, self._watermarks, uses)
        for machine in live:
            tracking = self._tracking(machine)
            if machine.control.must_halt:
                self._start(machine, machine.control.halt)
            elif machine.monitor.is_silent:
                self._start(machine, machine.control.notice_full_disk)
            if not machine.control.waits_for_disk:
                tracking.asked = False
                if machine.state == RUNNING and self._scan_is_due(machine, free):
                    self._start(machine, self._reclaim, machine)
            elif machine in cleared:
                self._start(machine, self._resume, machine)
            elif free >= self._watermarks.low and not tracking.asked:
                tracking.asked = True
                self._start(machine, self._reclaim_paused, machine)
        if free >= self._watermarks.ample:
            await self._ballast.take()

    def _free(self) -> int:
        """btrfs counts writes against its free space only at a commit, up to 30 seconds later."""
        free = shutil.disk_usage(self._folder).free
        if not self._copies_on_write:
            return free
        unseen = sum(max(_written(m) - each.committed, 0) for m, each in self._tracked.items())
        self._unseen_limit = unseen + _BYTES_IN_A_STEP
        return max(min(free, max(free, self._free_at_commit) - unseen), 0)

    def _live(self) -> list[Machine]:
        if self._machines.frozen:
            return []
        return [m for m in self._machines if m.state in (RUNNING, PAUSED) and not m.removed]

    def _tracking(self, machine: Machine) -> _Tracking:
        if machine not in self._tracked:
            size = self._size_of(machine)
            self._tracked[machine] = _Tracking(size, size)
        return self._tracked[machine]

    def _use(self, machine: Machine) -> DiskUse:
        held = _allocated(machine)
        size = _written(machine) if self._copies_on_write else held
        return DiskUse(held, size - self._tracking(machine).baseline)

    def _start(self, machine: Machine, job: Callable[..., Awaitable[None]], *args: Machine) -> None:
        """Unless the machine has that job under way."""

        async def work() -> None:
            try:
                await job(*args)
            except (CaissonError, OSError):
                if not machine.removed:
                    raise
            finally:
                del self._jobs[key]

        if (key := (machine, job.__name__)) not in self._jobs:
            self._jobs[key] = self._tasks.spawn(work())

    def _scan_is_due(self, machine: Machine, free: int) -> bool:
        period = _URGENT_SCAN_SECONDS if free < self._watermarks.ample else _SCAN_SECONDS
        tracking = self._tracking(machine)
        if time.monotonic() - tracking.scanned_at < period:
            return False
        tracking.scanned_at = time.monotonic()
        drives = reclaim.writable_drives(machine.folder, machine.record.spec.volumes)
        large = _allocated(machine) >= reclaim.WORTHWHILE_BYTES
        return large and any(map(reclaim.is_written, drives))

    async def _reclaim(self, machine: Machine) -> None:
        tracking, found = self._tracking(machine), await machine.control.scan()
        if sum(unused.size for unused in found) < reclaim.WORTHWHILE_BYTES:
            tracking.misses = 0
            return
        async with self._machines.lock(machine.id):
            if machine.state != RUNNING or machine.removed:
                return
            tracking.misses = 0 if await machine.control.free_space(found) else tracking.misses + 1
            if tracking.misses > (0 if self._free() < self._watermarks.ample else _MAX_MISSES):
                tracking.misses = 0
                async with machine.control.stopped(leave_paused=False, save=False):
                    pass

    async def _reclaim_paused(self, machine: Machine) -> None:
        async with self._machines.lock(machine.id):
            if machine.control.waits_for_disk and not machine.removed:
                async with machine.control.agent_only():
                    pass

    async def _resume(self, machine: Machine) -> None:
        async with self._machines.lock(machine.id):
            if machine.control.waits_for_disk and not machine.removed:
                await machine.control.stop_waiting()

    async def _commit_if_it_matters(self, sizes: dict[Machine, int]) -> None:
        """Before an estimate, which takes each overwrite for growth, could pause a sandbox."""
        free = shutil.disk_usage(self._folder).free
        changes = [abs(size - self._tracking(m).committed) for m, size in sizes.items()]
        doubt = self._released + abs(free - self._free_at_commit) + sum(changes)
        if doubt >= max(NOTABLE_BYTES, (free - self._watermarks.reserve) // 2):
            self._released = 0
            await run("sync", "--file-system", self._folder)
            self._free_at_commit = shutil.disk_usage(self._folder).free
            for machine, size in sizes.items():
                self._tracking(machine).committed = size
