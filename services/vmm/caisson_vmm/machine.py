"""One VM: its record, its process and its agent. Callers hold the machine's lock."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.files import write_atomically
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.sandbox_pb2 import Shape
from caisson_proto.guest.v1 import agent_pb2
from caisson_proto.vmm.v1 import machine_pb2
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord
from caisson_vmm import endings, layout
from caisson_vmm.activity import Activity
from caisson_vmm.agent import Agent
from caisson_vmm.cgroups import create_cgroups, limits_for, out_of_memory
from caisson_vmm.drivers.driver import MAX_STATE_BYTES, Driver, DriverError
from caisson_vmm.failures import disk_full
from caisson_vmm.jail import Jail
from caisson_vmm.launch_retry import LaunchError
from caisson_vmm.store.delta import Delta, Patch
from caisson_vmm.store.pages import bits_of
from caisson_vmm.usage import UsageHistory

log = logging.getLogger(__name__)
T = TypeVar("T")

STARTING = machine_pb2.MACHINE_STATE_STARTING
RUNNING = machine_pb2.MACHINE_STATE_RUNNING
PAUSED = machine_pb2.MACHINE_STATE_PAUSED
LOST = machine_pb2.MACHINE_STATE_LOST

_LAUNCH_FAILURES = (Reason.SANDBOX_LOST, Reason.GUEST_FAULT, Reason.INTERNAL)
_PAUSED_MARKER = "paused"
_BUSY_PING_SECONDS = 2
_IDLE_PING_SECONDS = 10
# A cloud's cheapest disk writes 125 MB/s, and `caisson down` saves eight VMs at once.
_SLOWEST_MIB_PER_SECOND = 8
# A hostile guest can take all of this, while other sandboxes wait their turn to be saved.
_MAX_MORE_SYNC_SECONDS = 60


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
        self.paused = (folder / _PAUSED_MARKER).exists()
        self.waits_for_disk = False
        self.removed = False
        # The guest wrote out its cache before its CPUs were last stopped.
        self.flushed = False
        self._driver = driver
        self._settings = settings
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
        return LOST if self.jail.ended.is_set() else PAUSED if self.paused else RUNNING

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
                else endings.why_ended(self.jail.read_log())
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
            await self.attend(self.agent.refresh(self.id))
            if prime:
                await self.attend(self.agent.ask(agent_pb2.PrimeRequest()))
        except CaissonError as error:
            if self._killed or error.reason not in _LAUNCH_FAILURES:
                raise
            if self.jail.ended.is_set():
                raise LaunchError(Reason.INTERNAL, self.lost_reason()) from None
            cause = error.message.partition(". ")[0] + endings.quoted(self.jail.read_log())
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
        async with self.stopped(hold=True, flush=False):
            pass

    async def unpause(self) -> None:
        (self.folder / _PAUSED_MARKER).unlink(missing_ok=True)
        await self._run()
        self.paused = False
        self.activity.touch()

    @asynccontextmanager
    async def stopped(self, hold: bool, flush: bool = True) -> AsyncIterator[None]:
        """Stops the CPUs for the block. If the block fails, the machine is as it was before.

        With `hold` the machine is paused from the start: it takes no new call, and stays stopped
        afterwards, also if this vmm dies.
        """
        was_paused = self.paused
        try:
            if hold and not was_paused:
                if not self.activity.idle_seconds(running=True):
                    self.activity.touch()
                self.paused = True
            if flush or not was_paused:
                await self._stop(flush)
            if hold:
                (self.folder / _PAUSED_MARKER).touch()
            yield
        except Exception:
            if not was_paused and self.state != LOST:
                await self.unpause()
            raise
        if not self.paused:
            await self._run()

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
        period = _BUSY_PING_SECONDS if self.activity.has_processes else _IDLE_PING_SECONDS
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
            self.activity.report(bool(answer.running_processes), self._pinged_at)
            self.usage.note(answer)
        except CaissonError as error:
            stopped = stops != self._stops or self._stopping or self.removed
            if self.state == RUNNING and not stopped:
                log.warning("guest fault", extra={"sandbox": self.id, "error": error.message})
                self.activity.report(False, self._pinged_at)
                self.agent.disconnect(error)
        finally:
            self._pinging = False

    def may_have_shut_down(self) -> bool:
        """Reads the console, and says so once for each time that it ends like a shutdown."""
        console = self.jail.read_log()
        if console == self._console or self.state != RUNNING:
            return False
        self._console = console
        return endings.has_shut_down(console)

    async def end_if_silent(self) -> None:
        """Firecracker runs on after a guest powers off. A program may only have printed that."""
        stops = self._stops
        try:
            await self.agent.ask(agent_pb2.PingRequest(), self._settings.guest_timeout_seconds / 6)
        except CaissonError as error:
            stopped = stops != self._stops or self._stopping
            if error.reason == Reason.GUEST_FAULT and not stopped:
                self.jail.kill()
            else:
                self._console = ""  # Something else explains the silence, so ask again later.

    async def recover(self) -> None:
        """Puts an adopted VM in the state on record: its last vmm may have died in mid-step."""
        if self.state == RUNNING:
            await self._drive(self._driver.resume(self.jail))
            self._needs_refresh = True
        elif self.state == PAUSED:
            await self._drive(self._driver.pause(self.jail))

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

    async def _stop(self, flush: bool) -> None:
        # User processes are frozen, so that whichever VM runs them next is refreshed first.
        # A guest that does not cooperate is stopped all the same, and harms only itself.
        if self.paused:
            await self._drive(self._driver.resume(self.jail))
        self._stopping = True
        self._stops += 1
        self.flushed = False
        patience = self._settings.guest_timeout_seconds
        with suppress(CaissonError):
            await self.agent.ask(agent_pb2.FreezeRequest(), patience / 6)
            patience += min(writing_seconds(self.record.blueprint.shape), _MAX_MORE_SYNC_SECONDS)
        # Also for one that was only slow to freeze: a volume's last writes depend on it.
        if flush:
            with suppress(CaissonError):
                await self.agent.ask(agent_pb2.SyncRequest(), patience)
                self.flushed = True
        await self._drive(self._driver.pause(self.jail))

    async def _run(self) -> None:
        await self._drive(self._driver.resume(self.jail))
        self._stopping = False
        self._needs_refresh = True
        with suppress(CaissonError):
            await self.agent.refresh(self.id)
            self._needs_refresh = False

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
