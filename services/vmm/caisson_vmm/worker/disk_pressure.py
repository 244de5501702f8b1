"""Keeps sandboxes, whose disks are sparse, from filling the worker's disk or meeting a full one.

It takes back what deleted files hold, pauses the sandboxes that `disk_policy` names, and lets them
go on. It never ends one.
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
from caisson_vmm.machines.machine import PAUSED, RUNNING, Machine
from caisson_vmm.machines.manager import Machines
from caisson_vmm.model.disk_policy import NOTABLE_BYTES, Levels, Use, at_fault, may_go_on

log = logging.getLogger(__name__)

# Firecracker passes a full disk on to its guest, so it must be stopped before it next writes.
WATCH_SECONDS = 0.025
_SURVEY_SECONDS = 10
_URGENT_SURVEY_SECONDS = 2
# After so many surveys that a write has overtaken, the guest's commands are stopped for one.
_MAX_MISSES = 6
_BYTES_IN_A_STEP = 2 << 30


@dataclass
class _Account:
    # Its size when the reserve was last whole, so that a slow writer is caught too.
    baseline: int
    committed: int
    # It has been asked for its deleted files since it was paused.
    asked: bool = False
    misses: int = 0
    surveyed_at: float = field(default_factory=time.monotonic)


def _allocated(machine: Machine) -> int:
    """With its read-only volumes, which root in the guest can mount for writing."""
    with suppress(FileNotFoundError):
        return sum((machine.folder / name).stat().st_blocks * 512 for name in layout.WRITABLE)
    return 0


def _written(machine: Machine) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        words = Path(f"/proc/{machine.jail.pid}/io").read_text().split()
        return int(words[words.index("write_bytes:") + 1]) - machine.reclaimed_bytes
    return 0


class DiskGuard:
    def __init__(
        self, machines: Machines, tasks: Tasks, folder: Path, settings: VmmSettings
    ) -> None:
        self._machines = machines
        self._tasks = tasks
        self._folder = folder
        self._levels = Levels(settings.disk_reserve_mib << 20)
        self._ballast = Ballast(folder, self._levels.ballast)
        self._accounts: dict[Machine, _Account] = {}
        self._jobs: dict[tuple[Machine, str], asyncio.Task[None]] = {}
        # With reflinks, a write over shared data takes room and leaves the file's size as it was.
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
        if shutil.disk_usage(self._folder).free >= self._levels.reserve + self._unseen_limit:
            return
        if (free := self._free()) >= self._levels.reserve:
            return
        uses = {machine: self._use(machine) for machine in self._live()}
        for machine in at_fault(free, self._levels, uses):
            if machine.cpus_run and not machine.waits_for_disk:
                log.warning("pausing for disk space", extra={"sandbox": machine.id, "free": free})
                machine.wait_for_disk()
        for machine in uses:
            if machine.must_halt:
                self._start(machine, Machine.halt)
        if free < self._levels.low:
            self._released += self._ballast.release()

    async def step(self) -> None:
        live = self._live()
        self._accounts = {machine: self._account(machine) for machine in live}
        sizes = {machine: self._size_of(machine) for machine in live}
        if self._copies_on_write:
            await self._commit_if_it_matters(sizes)
        free = self._free()
        for machine, size in sizes.items():
            account = self._account(machine)
            account.baseline = size if free >= self._levels.reserve else min(size, account.baseline)
        waiting = any(machine.waits_for_disk for machine in live)
        uses = {machine: self._use(machine) for machine in live} if waiting else {}
        cleared = may_go_on(free, self._levels, uses)
        for machine in live:
            account = self._account(machine)
            if machine.must_halt:
                self._start(machine, Machine.halt)
            elif machine.is_silent:
                self._start(machine, Machine.notice_full_disk)
            if not machine.waits_for_disk:
                account.asked = False
                if machine.state == RUNNING and self._survey_is_due(machine, free):
                    self._start(machine, self._reclaim)
            elif machine in cleared:
                self._start(machine, self._let_go)
            elif free >= self._levels.low and not account.asked:
                account.asked = True
                self._start(machine, self._reclaim_paused)
        if free >= self._levels.ample:
            await self._ballast.take()

    def _free(self) -> int:
        """btrfs counts writes against its free space only at a commit, up to 30 seconds later."""
        free = shutil.disk_usage(self._folder).free
        if not self._copies_on_write:
            return free
        unseen = sum(max(_written(m) - each.committed, 0) for m, each in self._accounts.items())
        self._unseen_limit = unseen + _BYTES_IN_A_STEP
        return max(min(free, max(free, self._free_at_commit) - unseen), 0)

    def _live(self) -> list[Machine]:
        if self._machines.frozen:
            return []
        return [m for m in self._machines if m.state in (RUNNING, PAUSED) and not m.removed]

    def _account(self, machine: Machine) -> _Account:
        if machine not in self._accounts:
            size = self._size_of(machine)
            self._accounts[machine] = _Account(size, size)
        return self._accounts[machine]

    def _use(self, machine: Machine) -> Use:
        held = _allocated(machine)
        size = _written(machine) if self._copies_on_write else held
        return Use(held, size - self._account(machine).baseline)

    def _start(self, machine: Machine, job: Callable[[Machine], Awaitable[None]]) -> None:
        """Unless the machine has that job under way."""

        async def work() -> None:
            try:
                await job(machine)
            except (CaissonError, OSError):
                if not machine.removed:
                    raise
            finally:
                del self._jobs[key]

        if (key := (machine, job.__name__)) not in self._jobs:
            self._jobs[key] = self._tasks.spawn(work())

    def _survey_is_due(self, machine: Machine, free: int) -> bool:
        period = _URGENT_SURVEY_SECONDS if free < self._levels.ample else _SURVEY_SECONDS
        account = self._account(machine)
        if time.monotonic() - account.surveyed_at < period:
            return False
        account.surveyed_at = time.monotonic()
        return _allocated(machine) >= reclaim.WORTHWHILE_BYTES and any(
            map(reclaim.is_written, machine.writable_drives)
        )

    async def _reclaim(self, machine: Machine) -> None:
        account, found = self._account(machine), await machine.survey()
        if sum(unused.size for unused in found) < reclaim.WORTHWHILE_BYTES:
            account.misses = 0
            return
        async with self._machines.lock(machine.id):
            if machine.state != RUNNING or machine.removed:
                return
            account.misses = 0 if await machine.give_back(found) else account.misses + 1
            if account.misses > (0 if self._free() < self._levels.ample else _MAX_MISSES):
                account.misses = 0
                async with machine.stopped(hold=False, save=False):
                    pass

    async def _reclaim_paused(self, machine: Machine) -> None:
        async with self._machines.lock(machine.id):
            if machine.waits_for_disk and not machine.removed:
                async with machine.tidying():
                    pass

    async def _let_go(self, machine: Machine) -> None:
        async with self._machines.lock(machine.id):
            if machine.waits_for_disk and not machine.removed:
                await machine.stop_waiting()

    async def _commit_if_it_matters(self, sizes: dict[Machine, int]) -> None:
        """Before an estimate, which takes each overwrite for growth, could pause a sandbox."""
        free = shutil.disk_usage(self._folder).free
        changes = [abs(size - self._account(m).committed) for m, size in sizes.items()]
        doubt = self._released + abs(free - self._free_at_commit) + sum(changes)
        if doubt >= max(NOTABLE_BYTES, (free - self._levels.reserve) // 2):
            self._released = 0
            await run("sync", "--file-system", self._folder)
            self._free_at_commit = shutil.disk_usage(self._folder).free
            for machine, size in sizes.items():
                self._account(machine).committed = size
