"""When a machine's CPUs run. They stop for a pause, a save, or a shortage of disk or memory.

Callers hold the machine's lock, unless a method needs none.
"""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.guest.v1 import agent_pb2
from caisson_proto.vmm.v1 import machine_pb2
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.machines import reclaim
from caisson_vmm.machines.activity import CallActivity
from caisson_vmm.machines.process import VmmProcess
from caisson_vmm.machines.throttle import DriveThrottle
from caisson_vmm.model.disk_policy import Watermarks
from caisson_vmm.model.errors import disk_full, held_in_save, waiting_for_disk
from caisson_vmm.model.resources import writing_seconds

STARTING = machine_pb2.MACHINE_STATE_STARTING
RUNNING = machine_pb2.MACHINE_STATE_RUNNING
PAUSED = machine_pb2.MACHINE_STATE_PAUSED
LOST = machine_pb2.MACHINE_STATE_LOST

_PAUSED_MARKER = "paused"
_WAITING_MARKER = "waits-for-disk"
# A hostile guest can take all of this, while other sandboxes wait their turn to be saved.
_MAX_MORE_SYNC_SECONDS = 60
_RECLAIM_ATTEMPTS = 4
# How long holes are punched for a save, and for a guest that is to run on.
_PUNCH_SECONDS, _BRIEF_PUNCH_SECONDS = 60, 0.25
# A process that has been killed closes its files a moment later.
_EXIT_SECONDS = 0.2


class RunControl:
    def __init__(
        self, process: VmmProcess, agent: AgentClient, activity: CallActivity, settings: VmmSettings
    ) -> None:
        self.paused = (process.jail.folder / _PAUSED_MARKER).exists()
        self.waits_for_disk = (process.jail.folder / _WAITING_MARKER).exists()
        # It is held for want of memory. It still reads as running, and its calls wait.
        self.held_since: float | None = None
        self._holds = 0
        # Its VMM takes requests.
        self.launched = process.record.state != STARTING
        # False only once the VMM has confirmed that they have stopped.
        self.cpus_run = True
        self.reclaimed_bytes = 0
        # The guest wrote out its cache before its CPUs were last stopped.
        self.flushed = False
        # It was silent when they were last stopped for a save.
        self.unanswered = False
        # While the CPUs are stopped, and for a ping that spans a stop, silence is no fault.
        self.stopping = False
        self.stops = 0
        self.needs_refresh = False
        self.brief_seconds = settings.guest_timeout_seconds / 6
        self.process, self._jail = process, process.jail
        self.agent = agent
        self.activity = activity
        self.throttle = DriveThrottle(process, settings)
        self._guest_timeout = settings.guest_timeout_seconds
        self._watermarks = Watermarks(settings.disk_reserve_mib << 20)
        # Held to start or stop the CPUs, which the guards do without the machine's lock.
        self._cpus = asyncio.Lock()

    @property
    def state(self) -> machine_pb2.MachineState.ValueType:
        if self.process.record.state == STARTING:
            return STARTING
        if self._jail.ended.is_set():
            return LOST
        return PAUSED if self.paused or self.waits_for_disk else RUNNING

    @property
    def held_seconds(self) -> float:
        return 0 if self.held_since is None else time.monotonic() - self.held_since

    @property
    def must_halt(self) -> bool:
        """One that waits for space still runs for a cleanup or a save, while there is some."""
        return self.waits_for_disk and self.cpus_run and (not self.stopping or self._lacks_space())

    async def pause(self) -> None:
        async with self.stopped(leave_paused=True, save=False):
            pass

    async def unpause(self) -> None:
        if self._lacks_space():
            self.wait_for_disk()
        if self.waits_for_disk:
            raise waiting_for_disk(self.process.id)
        await self._unpause()

    @asynccontextmanager
    async def stopped(
        self, leave_paused: bool, save: bool = True, preempted: bool = False
    ) -> AsyncIterator[None]:
        """Stops the CPUs for the block. If the block fails, the machine is as it was before.

        With `leave_paused` the machine is paused from the start: it takes no new call, and stays
        stopped afterwards, also if this vmm dies. With `save` the block stores it.
        """
        was_paused, was_running = self.paused, self.state != PAUSED
        short = preempted or self.held_since is not None
        if was_running or save:
            self.process.require_store()
        try:
            if leave_paused and not was_paused:
                if self.activity.in_use:
                    self.activity.touch()
                self.paused = True
                if was_running:
                    await self._drain(short)
            holds = self._holds
            if save or was_running:
                await self._quiesce(save, short)
            await self._stop_cpus()
            if save and self.waits_for_disk and not self.flushed:
                raise disk_full(f"save sandbox {self.process.id}")
            # A preemption stores its memory, and with that what it has not written.
            if save and self._holds != holds and not (self.flushed or preempted):
                raise held_in_save(self.process.id)
            if leave_paused:
                (self._jail.folder / _PAUSED_MARKER).touch()
            yield
        except Exception:
            if self.state != LOST:
                await (self._stop_cpus() if was_paused else self._unpause())
            raise
        if not self.paused:
            await self._run()

    async def recover(self) -> None:
        """Puts an adopted VM in the state on record: its last vmm may have died in mid-step."""
        if self.state == RUNNING:
            await self._start_cpus()
            self.needs_refresh = True
        if self.state == PAUSED:
            await self._stop_cpus()

    def wait_for_disk(self) -> None:
        """From now on it reads as paused. `halt` then stops its CPUs."""
        self.waits_for_disk = True
        self.stops += 1
        with suppress(OSError):
            (self._jail.folder / _WAITING_MARKER).touch()

    async def halt(self) -> None:
        """Needs no lock. Whoever holds it and waits for the guest is told why none answers."""
        interrupts = self.stopping
        await self._stop_cpus()
        if interrupts:
            self.agent.disconnect(waiting_for_disk(self.process.id))

    async def hold(self) -> None:
        """Needs no lock. A save still runs it, with its commands frozen."""
        self.held_since = self.held_since or time.monotonic()
        self._holds += 1
        self.stops += 1
        await self._stop_cpus()

    async def release(self) -> None:
        """Needs no lock. If a save has stopped it meanwhile, that starts it again."""
        since, self.held_since = self.held_since, None
        self.stops += 1
        self.activity.touch()
        # It also reads as paused while it still runs: before a pause, and during an unpause.
        paused = (self._jail.folder / _PAUSED_MARKER).exists()
        if self.state == LOST or paused or self.waits_for_disk or self.stopping:
            return
        self.needs_refresh = True
        try:
            # Whatever `cpus_run` says, since a VMM may obey a hold that it did not confirm.
            await self._start_cpus()
        except CaissonError:
            self.held_since = since
            raise

    async def notice_full_disk(self) -> None:
        """Needs no lock. The disk may have been full only between two of the guard's checks."""
        async with self._cpus:
            ask = self.process.driver.is_out_of_space
            stuck = self.cpus_run and await self.process.request(ask(self._jail))
        if stuck:
            self.wait_for_disk()
            await self.halt()

    async def stop_waiting(self) -> None:
        (self._jail.folder / _WAITING_MARKER).unlink(missing_ok=True)
        self.waits_for_disk = False
        self.activity.touch()
        if not self.paused:
            await self._run()

    @asynccontextmanager
    async def agent_only(self) -> AsyncIterator[None]:
        """Runs a waiting guest's agent, but not its commands, and frees what the block deletes."""
        try:
            await self._freeze()
            if not self.cpus_run:
                raise waiting_for_disk(self.process.id)
            yield
            await asyncio.sleep(_EXIT_SECONDS)
            # A sync takes space, so it must be known to give more.
            found = await self.scan(commit=True)
            if sum(unused.size for unused in found) >= reclaim.WORTHWHILE_BYTES:
                await self._quiesce(save=False)
        finally:
            if self.state != LOST:
                await self._stop_cpus()

    async def scan(self, commit: bool = False) -> list[reclaim.Reclaimable]:
        """Needs no lock."""
        if not self.cpus_run:
            return []
        drives = reclaim.writable_drives(self._jail.folder, self.process.record.spec.volumes)
        return await reclaim.scan(self.agent, drives, self.brief_seconds, commit)

    async def free_space(self, found: Sequence[reclaim.Reclaimable]) -> bool:
        """Stops a running guest for a moment. False if it has written since the scan."""
        if not any(unused.is_current() for unused in found):
            return False
        self.stops += 1
        self.stopping = True
        try:
            return await self._punch(found, _BRIEF_PUNCH_SECONDS)
        finally:
            self.stopping = False
            if self.state == RUNNING and self.held_since is None:
                await self._start_cpus()

    async def _drain(self, short_of_memory: bool) -> None:
        if short_of_memory:
            self.stopping = True
            if self.activity.has_unresumable_call:
                await self._start_cpus_if_stopped()
        await self.activity.drain(self.agent, short_of_memory)

    async def _freeze(self) -> bool:
        """Freezes the commands, so that whichever VM runs them next is refreshed first."""
        self.stopping = True
        self.stops += 1
        await self.throttle.lift()
        await self._start_cpus_if_stopped()
        return await self._tell(agent_pb2.FreezeRequest(), self.brief_seconds)

    async def _quiesce(self, save: bool, short_of_memory: bool = False) -> None:
        """A guest that does not cooperate is stopped all the same, and harms only itself."""
        self.flushed = False
        timeout = self._guest_timeout
        if await self._freeze():
            timeout += min(writing_seconds(self.process.record.spec.shape), _MAX_MORE_SYNC_SECONDS)
        # Also for one that was only slow to freeze: a volume's last writes depend on it.
        # Without a save it waits less, since the guest's memory holds what it has not written.
        timeout = timeout if save else self.brief_seconds
        self.flushed = await self._tell(agent_pb2.SyncRequest(), timeout)
        if save:
            # One that is only slow to sync still answers, and a second Freeze changes nothing.
            again = agent_pb2.FreezeRequest()
            self.unanswered = not (self.flushed or await self._tell(again, self.brief_seconds))
        if not self.flushed:
            return
        # Zeroing makes a snapshot smaller, but takes memory that the guest had given back.
        if save and not short_of_memory:
            await self._tell(agent_pb2.ZeroFreedMemoryRequest(), timeout / 6)
        for _ in range(_RECLAIM_ATTEMPTS):
            if not (found := await self.scan()) or await self._punch(found, _PUNCH_SECONDS):
                return
            await self._start_cpus()

    async def _tell(self, request: Message, seconds: float) -> bool:
        if self.cpus_run:
            with suppress(CaissonError):
                await self.agent.call(request, seconds)
                return True
        return False

    async def _punch(self, found: Sequence[reclaim.Reclaimable], seconds: float) -> bool:
        """Leaves the CPUs stopped. False if a drive has been written since the scan."""
        await self._stop_cpus()
        async with self._cpus:
            current = all(unused.is_current() for unused in found)
            work = asyncio.ensure_future(asyncio.to_thread(reclaim.punch_holes, found, seconds))
            try:
                await asyncio.shield(work)
            finally:
                # Also after a cancellation, no one may start the CPUs before the thread is done.
                self.reclaimed_bytes += await work
        return current

    async def _unpause(self) -> None:
        (self._jail.folder / _PAUSED_MARKER).unlink(missing_ok=True)
        await self._run()
        self.paused = False
        self.activity.touch()

    async def _run(self) -> None:
        await self.throttle.apply()
        if self.waits_for_disk or self.held_since is not None:
            await self._stop_cpus()
        # Asked again, since it may have been released in the meantime.
        if not self.waits_for_disk and self.held_since is None:
            await self._start_cpus()
        self.stopping = False
        self.needs_refresh = True
        if self.cpus_run:
            with suppress(CaissonError):
                await self.agent.refresh(self.process.id)
                self.needs_refresh = False

    def _lacks_space(self) -> bool:
        least = self._watermarks.low if self.waits_for_disk else self._watermarks.floor
        return shutil.disk_usage(self._jail.folder).free < least

    async def _start_cpus(self) -> None:
        """Unless the disk is too full, in which case the machine waits for it."""
        async with self._cpus:
            if self._lacks_space():
                self.wait_for_disk()
            else:
                self.cpus_run = True
                await self.process.request(self.process.driver.resume(self._jail))

    async def _start_cpus_if_stopped(self) -> None:
        """Or if a hold is stopping them just now."""
        if not self.cpus_run or self._cpus.locked():
            await self._start_cpus()

    async def _stop_cpus(self) -> None:
        async with self._cpus:
            if self.cpus_run:
                await self.process.request(self.process.driver.pause(self._jail))
                self.cpus_run = False
