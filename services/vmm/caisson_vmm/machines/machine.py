"""One VM on this worker: its record, its files and its parts. Callers hold the machine's lock."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import write_atomically
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.guest.v1 import agent_pb2
from caisson_proto.vmm.v1.machine_pb2 import MachineState
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord, StoredFile
from caisson_vmm.agent.client import AgentClient
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout, served
from caisson_vmm.host.jail import Jail
from caisson_vmm.host.memory import private_memory
from caisson_vmm.machines.activity import CallActivity
from caisson_vmm.machines.control import STARTING, RunControl
from caisson_vmm.machines.monitor import GuestMonitor
from caisson_vmm.machines.process import VmmProcess
from caisson_vmm.model.errors import LaunchError
from caisson_vmm.model.memory_policy import VmMemory
from caisson_vmm.model.pages import Pages
from caisson_vmm.model.resources import writing_seconds
from caisson_vmm.serving.fetcher import Wait
from caisson_vmm.serving.files import File
from caisson_vmm.serving.open import Serving
from caisson_vmm.store.delta import Delta, Patch
from caisson_vmm.store.pieces import pages_of

log = logging.getLogger(__name__)


class Machine:
    def __init__(
        self,
        folder: Path,
        record: MachineRecord,
        driver: Driver,
        settings: VmmSettings,
        serving: Serving,
    ) -> None:
        self.id = record.machine.sandbox_id
        self.record = record
        # Those of its files that the pager serves, by name.
        self.files: dict[str, File] = {}
        cgroups, device = [*map(Path, record.cgroups)], serving.pager.connection.device
        self.jail = Jail(folder, record.uid, cgroups, record.namespace_path, device)
        timeout = settings.boot_timeout_seconds
        self.process = VmmProcess(self.jail, record, driver, timeout, self._store_wait)
        self.agent = AgentClient(self.jail.socket, settings.guest_timeout_seconds)
        self.activity = CallActivity()
        self.control = RunControl(self.process, self.agent, self.activity, settings)
        self.monitor = GuestMonitor(self.control)
        self._settings = settings
        self._serving = serving

    @property
    def folder(self) -> Path:
        return self.jail.folder

    @property
    def state(self) -> MachineState.ValueType:
        return self.control.state

    @property
    def removed(self) -> bool:
        return self.process.removed

    def memory(self) -> VmMemory:
        used = 0 if self.jail.ended.is_set() else private_memory(self.jail.pid) >> 20
        return VmMemory(self.record.spec.shape.memory_mib, used, self.record.reserve_memory)

    def write_record(self, durable: bool = False) -> None:
        """Disks with no record are removed, so only a VM that has just begun can skip `durable`."""
        write_atomically(
            self.folder / layout.RECORD, self.record.SerializeToString(), durable=durable
        )

    async def launch(self, cold: bool) -> None:
        """Starts the VM from the files in its folder, and makes the guest its own."""
        process, spec = self.process, self.record.spec
        process.limit()
        self.jail.namespace = self.record.namespace_path
        with process.launch_errors():
            if cold:
                await process.request(process.driver.boot(self.jail, spec.shape))
            else:
                version = spec.platform.version
                await process.request(process.driver.restore(self.jail, spec.shape, version))
            self.control.launched = True
            await self.control.throttle.apply()
            if cold:
                await process.until_exit(self.agent.channel(self._settings.boot_timeout_seconds))
            await process.until_exit(self.agent.refresh(self.id, new_network=not cold))

    async def mount_volume(self, slot: int) -> None:
        await self.control.throttle.apply()
        name, volume = layout.VOLUMES[slot], self.record.spec.volumes[slot]
        await self.process.request(self.process.driver.grow_drive(self.jail, name))
        await self.agent.call(
            agent_pb2.MountVolumeRequest(
                slot=slot,
                path=volume.path,
                read_only=volume.read_only,
                size_bytes=served.backing(self.folder / name).stat().st_size,
            )
        )

    def require_idle(self, seconds: float) -> None:
        """Lets an idle timer find that a call has come since it looked."""
        if self.activity.idle_seconds(running=not self.control.paused) < seconds:
            raise CaissonError(Reason.WRONG_STATE, f"Sandbox {self.id} is no longer idle.")

    async def capture(self) -> tuple[bytes, Delta]:
        """A stopped VM's device state, and its memory against its base's."""
        spec = self.record.spec
        save = self.process.driver.save(self.jail, spec.shape, self._settings.keep_free_bytes)
        saved = await self.process.request(save, writing_seconds(spec.shape))
        patches = [Patch(self.folder / layout.MEMORY, pages_of(spec.changed)), *saved.changed]
        base: Path | Pages = {}
        if file := self.files.get(layout.BASE_MEMORY):
            base = pages_of(file.record.content.segments)
        elif layout.BASE_MEMORY in spec.images:
            base = self.folder / layout.BASE_MEMORY
        restored = self.files.get(layout.MEMORY)
        parent = restored.record.content if restored else StoredFile()
        return saved.state, Delta(spec.shape.memory_mib << 20, patches, base, parent)

    async def remove(self, why: CaissonError) -> None:
        """Ends the VM, failing the calls under way with `why`, and removes its files."""
        self.process.removed = True
        self.agent.end(why)
        await self.jail.destroy()
        # The record goes first: a folder without one is garbage to whoever finds it.
        (self.folder / layout.RECORD).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, self.folder)
        await self._serving.files.remove_unused()

    def _store_wait(self) -> Wait | None:
        """The kernel asks once for a page that VMs share, so another's request may be the cause."""
        for wait in self._serving.fetcher.waits() if not self.jail.ended.is_set() else ():
            held_up = wait.uid == self.record.uid or self.state == STARTING
            if wait.file in self.files.values() and (held_up or self.monitor.is_silent):
                return wait
        return None


async def retry_launch(attempt: Callable[[], Awaitable[object]]) -> None:
    """Some of Ubuntu's 6.8 kernels now and then fail a VM's first run as out of memory."""
    try:
        await attempt()
    except LaunchError as error:
        if error.reason == Reason.GUEST_FAULT:  # The caller has waited long enough.
            raise
        log.warning("starting a VM again", extra={"error": error.cause})
        await attempt()
