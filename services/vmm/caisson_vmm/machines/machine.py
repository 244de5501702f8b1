"""One VM: its record, its process and its agent. Callers hold the machine's lock."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import write_atomically
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.guest.v1 import agent_pb2
from caisson_proto.vmm.v1 import machine_pb2
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm.agent.client import Agent
from caisson_vmm.drivers.base import MAX_STATE_BYTES, Driver, DriverError
from caisson_vmm.host import layout
from caisson_vmm.host.cgroups import create_cgroups, limits_for, out_of_memory
from caisson_vmm.host.jail import Jail
from caisson_vmm.machines import reclaim
from caisson_vmm.machines.launch_retry import LaunchError
from caisson_vmm.machines.oom_kills import MemoryKills
from caisson_vmm.machines.usage import UsageHistory
from caisson_vmm.model import exit_reason
from caisson_vmm.model.disk_policy import Levels
from caisson_vmm.model.errors import disk_full, waiting_for_disk
from caisson_vmm.model.idle import Activity, is_working
from caisson_vmm.model.pages import bits_of
from caisson_vmm.store.delta import Delta, Patch

log = logging.getLogger(__name__)
T = TypeVar("T")

STARTING = machine_pb2.MACHINE_STATE_STARTING
RUNNING = machine_pb2.MACHINE_STATE_RUNNING
PAUSED = machine_pb2.MACHINE_STATE_PAUSED
LOST = machine_pb2.MACHINE_STATE_LOST

_LAUNCH_FAILURES = (Reason.SANDBOX_LOST, Reason.GUEST_FAULT, Reason.INTERNAL)
_PAUSED_MARKER = "paused"
_WAITING_MARKER = "waits-for-disk"
# A cloud's cheapest disk writes 125 MB/s, and `caisson down` saves eight VMs at once.
_SLOWEST_MIB_PER_SECOND = 8
# A hostile guest can take all of this, while other sandboxes wait their turn to be saved.
_MAX_MORE_SYNC_SECONDS = 60
_RECLAIM_ATTEMPTS = 4
# How long holes are punched for a save, and for a guest that is to run on.
_PUNCH_SECONDS, _BRIEF_PUNCH_SECONDS = 60, 0.25
_SILENT_SECONDS = 2
# A process that has been killed closes its files a moment later.
_EXIT_SECONDS = 0.2


def writing_seconds(shape: Shape) -> float:
    """How much longer a step may take that writes out up to all of a guest's memory."""
    return shape.memory_mib / _SLOWEST_MIB_PER_SECOND


class Machine:
    def __init__(
        self, folder: Path, record: MachineRecord, driver: Driver, settings: VmmSettings
    ) -> None:
        self.id = record.machine.sandbox_id
        self.folder = folder
        self.record = record
        self.jail = Jail(folder, record.uid, [*map(Path, record.cgroups)], record.namespace_path)
        self.agent = Agent(self.jail.socket, settings.guest_timeout_seconds)
        self.activity = Activity()
        self.usage = UsageHistory()
        self.memory_kills = MemoryKills(self.id)
        self.paused = (folder / _PAUSED_MARKER).exists()
        self.waits_for_disk = (folder / _WAITING_MARKER).exists()
        # False only once the VMM has confirmed that they have stopped.
        self.cpus_run = True
        self.reclaimed_bytes = 0
        self.removed = False
        # The guest wrote out its cache before its CPUs were last stopped.
        self.flushed = False
        self._driver = driver
        self._settings = settings
        self._brief_seconds = settings.guest_timeout_seconds / 6
        self._levels = Levels(settings.disk_reserve_mib << 20)
        # Held to start or stop the CPUs, which the disk guard does without the machine's lock.
        self._cpus = asyncio.Lock()
        # While the CPUs are stopped, and for a ping that spans a stop, silence is no fault.
        self._stopping = False
        self._stops = 0
        self._pinged_at = time.monotonic()
        self._pinging = False
        self._needs_refresh = False
        self._console = ""
        self._killed = False

    @property
    def state(self) -> machine_pb2.MachineState.ValueType:
        if self.record.state == STARTING:
            return STARTING
        if self.jail.ended.is_set():
            return LOST
        return PAUSED if self.paused or self.waits_for_disk else RUNNING

    @property
    def writable_drives(self) -> list[Path]:
        names = reclaim.writable_drives(self.record.blueprint.volumes)
        return [self.folder / name for name in names]

    @property
    def must_halt(self) -> bool:
        """One that waits for room still runs to be tidied or saved, while there is some."""
        return self.waits_for_disk and self.cpus_run and (not self._stopping or self._lacks_room())

    @property
    def is_silent(self) -> bool:
        asked = self.cpus_run and (self._pinging or self._stopping)
        return asked and time.monotonic() - self._pinged_at > _SILENT_SECONDS

    def write_record(self, durable: bool = False) -> None:
        """Disks with no record are removed, so only a VM that has just begun can skip `durable`."""
        write_atomically(
            self.folder / layout.RECORD, self.record.SerializeToString(), durable=durable
        )

    def lost_error(self) -> CaissonError:
        return CaissonError(
            Reason.SANDBOX_LOST,
            f"Sandbox {self.id} is lost: {self.lost_reason()}. Boot what is left of its disk with "
            f"`caisson resume --cold {self.id}`, roll it back, or delete it.",
        )

    def lost_reason(self) -> str:
        if not self.record.lost_reason:
            self.record.lost_reason = (
                "its VM passed its memory limit on the host"
                if out_of_memory(self.jail.cgroups)
                else exit_reason.why_ended(self.jail.read_log())
            )
        return self.record.lost_reason

    def kill(self, reason: str) -> None:
        """Ends the VM on purpose, and keeps its files."""
        self._killed = True
        self.record.lost_reason = self.record.lost_reason or reason
        self.jail.kill()

    def limit(self) -> None:
        shape = self.record.blueprint.shape
        create_cgroups(self.jail.cgroups, limits_for(shape, self._driver.overhead_mib))

    async def launch(self, cold: bool, prime: bool = False) -> None:
        """Starts the VM from the files in its folder, and makes the guest its own.

        With `prime` it also runs a first command.
        """
        shape, version = self.record.blueprint.shape, self.record.blueprint.platform.version
        self.limit()
        self.jail.namespace = self.record.namespace_path
        try:
            if cold:
                await self._drive(self._driver.boot(self.jail, shape))
                await self.attend(self.agent.channel(self._settings.boot_timeout_seconds))
            else:
                await self._drive(self._driver.restore(self.jail, shape, version))
            await self.attend(self.agent.refresh(self.id, new_network=not cold))
            if prime:
                await self.attend(self.agent.ask(agent_pb2.PrimeRequest()))
        except CaissonError as error:
            if self._killed or error.reason not in _LAUNCH_FAILURES:
                raise
            if self.jail.ended.is_set():
                raise LaunchError(Reason.INTERNAL, self.lost_reason()) from None
            cause = error.message.partition(". ")[0] + exit_reason.quoted(self.jail.read_log())
            raise LaunchError(error.reason, cause[0].lower() + cause[1:]) from None

    async def mount_volume(self, slot: int) -> None:
        name, volume = layout.VOLUMES[slot], self.record.blueprint.volumes[slot]
        await self._drive(self._driver.grow_drive(self.jail, name))
        await self.agent.ask(
            agent_pb2.MountVolumeRequest(
                slot=slot,
                path=volume.path,
                read_only=volume.read_only,
                size_bytes=(self.folder / name).stat().st_size,
            )
        )

    def require_idle(self, seconds: float) -> None:
        """Lets an idle timer find that a call has come since it looked."""
        if self.activity.idle_seconds(running=not self.paused) < seconds:
            raise CaissonError(Reason.WRONG_STATE, f"Sandbox {self.id} is no longer idle.")

    async def pause(self) -> None:
        async with self.stopped(hold=True, save=False):
            pass

    async def unpause(self) -> None:
        if self._lacks_room():
            self.wait_for_disk()
        if self.waits_for_disk:
            raise waiting_for_disk(self.id)
        await self._unpause()

    @asynccontextmanager
    async def stopped(self, hold: bool, save: bool = True) -> AsyncIterator[None]:
        """Stops the CPUs for the block. If the block fails, the machine is as it was before.

        With `hold` the machine is paused from the start: it takes no new call, and stays stopped
        afterwards, also if this vmm dies. With `save` the block stores it.
        """
        was_paused, was_running = self.paused, self.state != PAUSED
        try:
            if hold and not was_paused:
                if self.activity.calls.in_use:
                    self.activity.touch()
                self.paused = True
                if was_running:
                    await self.activity.calls.settle(self.agent)
            if save or was_running:
                await self._quiesce(save)
            await self._stop_cpus()
            if save and self.waits_for_disk and not self.flushed:
                raise disk_full(f"save sandbox {self.id}")
            if hold:
                (self.folder / _PAUSED_MARKER).touch()
            yield
        except Exception:
            if self.state != LOST:
                await (self._stop_cpus() if was_paused else self._unpause())
            raise
        if not self.paused:
            await self._run()

    def wait_for_disk(self) -> None:
        """From now on it reads as paused. `halt` then stops its CPUs."""
        self.waits_for_disk = True
        self._stops += 1
        with suppress(OSError):
            (self.folder / _WAITING_MARKER).touch()

    async def halt(self) -> None:
        """Needs no lock. Whoever holds it and waits for the guest is told why none answers."""
        interrupts = self._stopping
        await self._stop_cpus()
        if interrupts:
            self.agent.disconnect(waiting_for_disk(self.id))

    async def notice_full_disk(self) -> None:
        """Needs no lock. The disk may have been full only between two of the guard's checks."""
        async with self._cpus:
            stuck = self.cpus_run and await self._drive(self._driver.is_out_of_space(self.jail))
        if stuck:
            self.wait_for_disk()
            await self.halt()

    async def stop_waiting(self) -> None:
        (self.folder / _WAITING_MARKER).unlink(missing_ok=True)
        self.waits_for_disk = False
        self.activity.touch()
        if not self.paused:
            await self._run()

    @asynccontextmanager
    async def tidying(self) -> AsyncIterator[None]:
        """Runs a waiting guest's agent, but not its commands, and frees what the block deletes."""
        try:
            await self._freeze()
            if not self.cpus_run:
                raise waiting_for_disk(self.id)
            yield
            await asyncio.sleep(_EXIT_SECONDS)
            # A sync takes space, so it must be known to give more.
            found = await self.survey(commit=True)
            if sum(unused.size for unused in found) >= reclaim.WORTHWHILE_BYTES:
                await self._quiesce(save=False)
        finally:
            if self.state != LOST:
                await self._stop_cpus()

    async def survey(self, commit: bool = False) -> list[reclaim.Unused]:
        """Needs no lock."""
        if not self.cpus_run:
            return []
        volumes = self.record.blueprint.volumes
        return await reclaim.survey(self.agent, self.folder, volumes, self._brief_seconds, commit)

    async def give_back(self, found: Sequence[reclaim.Unused]) -> bool:
        """Stops a running guest for a moment. False if it has written since the survey."""
        if not any(unused.is_current() for unused in found):
            return False
        self._stops += 1
        self._stopping = True
        try:
            return await self._punch(found, _BRIEF_PUNCH_SECONDS)
        finally:
            self._stopping = False
            if self.state == RUNNING:
                await self._start_cpus()

    async def capture(self) -> tuple[bytes, Delta]:
        """A stopped VM's device state, and its memory against its base's."""
        blueprint = self.record.blueprint
        keep_free = self._settings.keep_free_bytes
        save = self._driver.save(self.jail, blueprint.shape, keep_free)
        saved = await self._drive(save, writing_seconds(blueprint.shape))
        inherited = {window.index: bits_of(window) for window in blueprint.changed}
        patches = [Patch(self.folder / layout.MEMORY, inherited), *saved.changed]
        base = self.folder / layout.BASE_MEMORY if layout.BASE_MEMORY in blueprint.images else None
        return saved.state, Delta(blueprint.shape.memory_mib << 20, patches, base)

    def ping_is_due(self, at_once: bool = False) -> bool:
        period = self.activity.ping_seconds
        due = at_once or self._needs_refresh or time.monotonic() - self._pinged_at >= period
        return due and self.state == RUNNING and not self._pinging and not self._stopping

    async def ping(self) -> None:
        """Keeps the clock right, learns of activity, and fails the calls of a silent guest."""
        self._pinging, self._pinged_at, stops = True, time.monotonic(), self._stops
        try:
            if self._needs_refresh and not self._stopping:
                await self.agent.refresh(self.id)
                self._needs_refresh = False
            answer = await self.agent.ping()
            self.activity.measure(is_working(answer, self.record.blueprint.shape.cpus))
            self.memory_kills.note(answer.memory_kills)
            self.usage.note(answer)
        except CaissonError as error:
            stopped = stops != self._stops or self._stopping or self.removed
            if self.state == RUNNING and not stopped:
                log.warning("guest fault", extra={"sandbox": self.id, "error": error.message})
                self.activity.measure(working=False)
                self.agent.disconnect(error)
        finally:
            self._pinging = False

    def may_have_shut_down(self) -> bool:
        """Reads the console, and says so once for each time that it ends like a shutdown."""
        console = self.jail.read_log()
        if console == self._console or self.state != RUNNING:
            return False
        self._console = console
        return exit_reason.has_shut_down(console)

    async def end_if_silent(self) -> None:
        """Firecracker runs on after a guest powers off. A program may only have printed that."""
        stops = self._stops
        try:
            await self.agent.ask(agent_pb2.PingRequest(), self._brief_seconds)
        except CaissonError as error:
            stopped = stops != self._stops or self._stopping
            if error.reason == Reason.GUEST_FAULT and not stopped:
                self.jail.kill()
            else:
                self._console = ""  # Something else explains the silence, so ask again later.

    async def recover(self) -> None:
        """Puts an adopted VM in the state on record: its last vmm may have died in mid-step."""
        if self.state == RUNNING:
            await self._start_cpus()
            self._needs_refresh = True
        if self.state == PAUSED:
            await self._stop_cpus()

    async def remove(self, why: CaissonError) -> None:
        """Ends the VM, failing the calls under way with `why`, and removes its files."""
        self.removed = True
        self.agent.end(why)
        await self.jail.destroy()
        # The record goes first: a folder without one is rubbish to whoever finds it.
        (self.folder / layout.RECORD).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, self.folder)

    async def attend(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        """Awaits work, unless the VM ends first."""
        task, ended = asyncio.create_task(work), asyncio.create_task(self.jail.ended.wait())
        try:
            await asyncio.wait([task, ended], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            if ended.done():
                raise self.lost_error()
            raise DriverError(f"no answer in {timeout:.0f} s")
        finally:
            ended.cancel()
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    async def _freeze(self) -> bool:
        """Freezes the commands, so that whichever VM runs them next is refreshed first."""
        self._stopping = True
        self._stops += 1
        if not self.cpus_run:
            await self._start_cpus()
        return await self._tell(agent_pb2.FreezeRequest(), self._brief_seconds)

    async def _quiesce(self, save: bool) -> None:
        """A guest that does not cooperate is stopped all the same, and harms only itself."""
        self.flushed = False
        patience = self._settings.guest_timeout_seconds
        if await self._freeze():
            patience += min(writing_seconds(self.record.blueprint.shape), _MAX_MORE_SYNC_SECONDS)
        # Also for one that was only slow to freeze: a volume's last writes depend on it.
        # Without a save it waits less, since the guest's memory holds what it has not written.
        patience = patience if save else self._brief_seconds
        self.flushed = await self._tell(agent_pb2.SyncRequest(), patience)
        if not self.flushed:
            return
        if save:
            await self._tell(agent_pb2.ZeroFreedMemoryRequest(), patience / 6)
        for _ in range(_RECLAIM_ATTEMPTS):
            if not (found := await self.survey()) or await self._punch(found, _PUNCH_SECONDS):
                return
            await self._start_cpus()

    async def _tell(self, request: Message, seconds: float) -> bool:
        if self.cpus_run:
            with suppress(CaissonError):
                await self.agent.ask(request, seconds)
                return True
        return False

    async def _punch(self, found: Sequence[reclaim.Unused], seconds: float) -> bool:
        """Leaves the CPUs stopped. False if a drive has been written since the survey."""
        await self._stop_cpus()
        async with self._cpus:
            current = all(unused.is_current() for unused in found)
            work = asyncio.ensure_future(asyncio.to_thread(reclaim.give_back, found, seconds))
            try:
                await asyncio.shield(work)
            finally:
                # Also after a cancellation, no one may start the CPUs before the thread is done.
                self.reclaimed_bytes += await work
        return current

    async def _unpause(self) -> None:
        (self.folder / _PAUSED_MARKER).unlink(missing_ok=True)
        await self._run()
        self.paused = False
        self.activity.touch()

    async def _run(self) -> None:
        await (self._stop_cpus() if self.waits_for_disk else self._start_cpus())
        self._stopping = False
        self._needs_refresh = True
        if self.cpus_run:
            with suppress(CaissonError):
                await self.agent.refresh(self.id)
                self._needs_refresh = False

    def _lacks_room(self) -> bool:
        least = self._levels.low if self.waits_for_disk else self._levels.floor
        return shutil.disk_usage(self.folder).free < least

    async def _start_cpus(self) -> None:
        """Unless the disk is too full, in which case the machine waits for it."""
        async with self._cpus:
            if self._lacks_room():
                self.wait_for_disk()
            else:
                self.cpus_run = True
                await self._drive(self._driver.resume(self.jail))

    async def _stop_cpus(self) -> None:
        async with self._cpus:
            if self.cpus_run:
                await self._drive(self._driver.pause(self.jail))
                self.cpus_run = False

    async def _drive(self, request: Coroutine[Any, Any, T], more_seconds: float = 0) -> T:
        try:
            return await self.attend(request, self._settings.boot_timeout_seconds + more_seconds)
        except DriverError as error:
            # A VMM's sockets close a moment before its exit shows.
            with suppress(TimeoutError):
                await asyncio.wait_for(self.jail.ended.wait(), 0.5)
            console = self.jail.read_log()
            log.error("VMM failed", extra={"sandbox": self.id, "error": error, "console": console})
            if self.jail.ended.is_set():
                raise self.lost_error() from None
            if shutil.disk_usage(self.folder).free < MAX_STATE_BYTES or "os error 28" in str(error):
                raise disk_full(f"save sandbox {self.id}") from None
            raise CaissonError(
                Reason.INTERNAL, f"The VMM of {self.id} failed: {error}. See the vmm's log."
            ) from None
