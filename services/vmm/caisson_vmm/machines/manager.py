"""The machines on this worker: starting, finding, adopting, watching and destroying them."""

import asyncio
import logging
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.locks import Locks
from caisson_lib.base.tasks import Tasks, gather_all
from caisson_lib.settings import Settings
from caisson_proto.netgw.v1 import network_pb2
from caisson_proto.vmm.v1.machine_pb2 import Binding, MachineRef, MachineStatus
from caisson_proto.vmm.v1.storage_pb2 import MachineRecord, MachineSpec
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout, served
from caisson_vmm.host.delegation import parent_cgroups
from caisson_vmm.host.jail import fresh_uid
from caisson_vmm.machines import replacement
from caisson_vmm.machines.control import LOST, RUNNING, STARTING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.networks import Networks
from caisson_vmm.model.errors import disk_full, not_resident
from caisson_vmm.serving.files import File
from caisson_vmm.serving.open import Serving

log = logging.getLogger(__name__)

# Machines that are booted to make a base snapshot are internal to the vmm.
BASE_PREFIX = "base-"


def _gone(sandbox_id: str) -> CaissonError:
    return CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} was deleted.")


class MachineManager:
    def __init__(
        self, settings: Settings, driver: Driver, networks: Networks, tasks: Tasks, serving: Serving
    ) -> None:
        self._serving = serving
        self._settings = settings
        self._driver = driver
        self._networks = networks
        self._tasks = tasks
        self._folder = layout.machines_folder(settings.home)
        self._parent_cgroups = parent_cgroups()
        self._machines: dict[str, Machine] = {}
        # Those whose successors are starting.
        self._fallbacks: set[Machine] = set()
        self._locks = Locks()
        self._adopted = False
        self.frozen = False

    def __iter__(self) -> Iterator[Machine]:
        return iter(list(self._machines.values()))

    def lock(self, sandbox_id: str) -> asyncio.Lock:
        """Held across every change to a machine or its network."""
        return self._locks.of(sandbox_id)

    def find(self, sandbox_id: str) -> Machine | None:
        return self._machines.get(sandbox_id)

    def current(self, ref: MachineRef) -> Machine | None:
        """The sandbox's machine, which is of this epoch or an older one."""
        machine = self._machines.get(ref.sandbox_id)
        if machine and machine.record.machine.epoch > ref.epoch:
            raise CaissonError(
                Reason.WRONG_STATE, f"Sandbox {ref.sandbox_id} has a newer VM than the call names."
            )
        return machine

    @asynccontextmanager
    async def locked(self, ref: MachineRef, even_lost: bool = False) -> AsyncIterator[Machine]:
        """That machine, with its lock held. A lost one may be older, after a failed start."""
        async with self.lock(ref.sandbox_id):
            machine = self.current(ref)
            if not machine or (machine.record.machine.epoch != ref.epoch and machine.state != LOST):
                raise not_resident(ref.sandbox_id)
            if machine.state == LOST and not even_lost:
                raise machine.process.lost_error()
            yield machine

    def files_in_use(self) -> list[File]:
        return [file for each in self if each.state != LOST for file in each.files.values()]

    def require_disk_space(self) -> None:
        if shutil.disk_usage(self._folder).free < self._settings.vmm.disk_reserve_mib << 20:
            raise disk_full("start a sandbox")

    @asynccontextmanager
    async def starting(
        self,
        ref: MachineRef,
        spec: MachineSpec,
        fill: Callable[[Path], Awaitable[None]],
        binding: Binding | None,
        new_disks: bool = True,
    ) -> AsyncIterator[Machine]:
        """A new machine with its files and network, for the block to launch. Hold its lock.

        If the block fails, nothing of it is left, and the sandbox's earlier machine is as it was.
        """
        if new_disks:
            self.require_disk_space()
        old = self.find(ref.sandbox_id)
        name = f"caisson-{self._settings.home.id}-{ref.sandbox_id}-{ref.epoch}"
        async with self._replacing(old):
            record = MachineRecord(
                format_version=layout.FORMAT_VERSION,
                machine=ref,
                state=STARTING,
                spec=spec,
                env=_environment(binding) if binding else {},
                reserve_memory=bool(binding and binding.reserve_memory),
                uid=fresh_uid({machine.record.uid for machine in (*self, *self._fallbacks)}),
                cgroups=[str(parent / name) for parent in self._parent_cgroups],
            )
            folder = self._folder / ref.sandbox_id
            machine = Machine(folder, record, self._driver, self._settings.vmm, self._serving)
            self._machines[machine.id] = machine
            try:
                folder.mkdir(0o700)
                machine.write_record()
                grant = binding.grant if binding else None
                request = network_pb2.CreateNetworkRequest(
                    sandbox_id=machine.id, grant=grant, tap_owner=record.uid
                )
                made: list[Any] = await gather_all(
                    self._networks.CreateNetwork(request), fill(folder)
                )
                machine.files = self._serving.files.in_folder(folder)
                has_room_for = self._serving.fetcher.has_room_for
                if new_disks and not has_room_for(machine.files.values(), self.files_in_use()):
                    raise disk_full("start a sandbox")
                record.namespace_path = made[0].namespace_path
                await failpoint("vmm.start.prepared")
                yield machine
                await failpoint("vmm.start.launched")
                if old and machine.jail.ended.is_set():
                    raise machine.process.lost_error()
                if not machine.removed:
                    record.state = RUNNING
                    machine.write_record()
                    if old:  # A power cut must find one of the two.
                        await asyncio.to_thread(
                            _sync, machine.folder, [*_drives(machine), layout.RECORD]
                        )
                    self._tasks.spawn(self._sync_later(machine))
                    self._tasks.spawn(self._watch(machine))
                    await self._hand_over_network(machine)
            except Exception:
                await self.destroy(machine)
                raise

    @asynccontextmanager
    async def _replacing(self, old: Machine | None) -> AsyncIterator[None]:
        if not old:
            yield
            return
        self._fallbacks.add(old)
        try:
            await replacement.keep_as_fallback(old, self._networks)
            await failpoint("vmm.start.fallback_kept")
            yield
        except Exception:
            replacement.reinstate(old, self.frozen)
            self._machines[old.id] = old
            with suppress(CaissonError):  # Or `remove_orphan_networks` does, once netgw is back.
                await replacement.return_network(old, self._networks)
            raise
        finally:
            self._fallbacks.discard(old)
        await failpoint("vmm.start.replaced")
        why = CaissonError(Reason.WRONG_STATE, f"Sandbox {old.id} was restored from a snapshot.")
        await replacement.discard(old, why, self._networks)

    async def bind(self, machine: Machine, binding: Binding) -> None:
        await self._networks.BindNetwork(
            network_pb2.BindNetworkRequest(sandbox_id=machine.id, grant=binding.grant)
        )
        if (env := _environment(binding)) != dict(machine.record.env):
            machine.record.env.clear()
            machine.record.env.update(env)
            machine.write_record()
            self._tasks.spawn(self._sync_later(machine))
        machine.activity.touch()

    async def destroy(self, machine: Machine, why: CaissonError | None = None) -> None:
        """Hold the machine's lock."""
        await machine.remove(why or _gone(machine.id))
        self._machines.pop(machine.id, None)
        await failpoint("vmm.destroy.removed")
        with suppress(CaissonError):  # If netgw is away, `remove_orphan_networks` does it later.
            await self._delete_network(machine.id)

    async def adopt(self) -> None:
        """Takes over the machines of the last vmm, and removes what it left half made."""
        self._folder.mkdir(parents=True, exist_ok=True)
        # In order, so that a machine comes before its fallback.
        for folder in sorted(self._folder.iterdir()):
            record = layout.read_record(folder)
            if not record:
                shutil.rmtree(folder)
                continue
            machine = Machine(folder, record, self._driver, self._settings.vmm, self._serving)
            machine.files = self._serving.files.in_folder(folder)
            if record.state == STARTING or machine.id in self._machines:
                await machine.remove(_gone(machine.id))
                continue
            self._machines[machine.id] = machine
            if machine.jail.adopt():
                if machine.files and self._serving.pager.is_new:
                    machine.process.kill("the process that held its files' mount was killed")
                # An older systemd can restart the unit only with the limits off.
                try:
                    machine.process.limit()
                except OSError as error:
                    log.error("cannot limit a VM", extra={"sandbox": machine.id, "error": error})
            if folder.name != machine.id:
                replacement.reinstate(machine, self.frozen)
            self._tasks.spawn(self._watch(machine))
            self._tasks.spawn(self._recover(machine))
        self._adopted = True

    def release(self) -> None:
        """Lets go of every VM, and leaves it running."""
        ended = all(machine.jail.ended.is_set() for machine in (*self, *self._fallbacks))
        self._serving.pager.may_stop = self._adopted and ended
        for machine in self:
            machine.agent.end(CaissonError(Reason.UNAVAILABLE, "The vmm is restarting. Try again."))
            machine.jail.release()

    def set_frozen(self, frozen: bool) -> None:
        """By signal, which needs neither a machine's lock nor an answer from its VMM."""
        self.frozen = frozen
        for machine in self:
            machine.jail.kill(signal.SIGSTOP if frozen else signal.SIGCONT)

    async def lose_all(self, reason: str) -> None:
        live = [m for m in (*self, *self._fallbacks) if m.jail.pid and not m.removed]
        for machine in live:
            machine.process.kill(reason)
        for machine in live:
            await machine.jail.ended.wait()

    async def statuses(self) -> Sequence[MachineStatus]:
        try:
            listed = await self._networks.ListNetworks(network_pb2.ListNetworksRequest(), timeout=2)
            network_idle = {n.sandbox_id: n.idle_seconds for n in listed.networks}
        except CaissonError:
            network_idle = {}  # Unknown counts as busy.
        return [
            MachineStatus(
                machine=machine.record.machine,
                state=machine.state,
                waits_for_disk=machine.control.waits_for_disk,
                waits_for_store=wait.cause if (wait := machine.process.store_wait()) else "",
                lost_reason=machine.process.lost_reason() if machine.state == LOST else "",
                awaited=machine.activity.awaited,
                memory_mib=machine.memory().used,
                held_seconds=machine.control.held_seconds,
                has_unresumable_call=machine.activity.has_unresumable_call,
                idle_seconds=min(
                    machine.activity.idle_seconds(running=machine.state == RUNNING),
                    network_idle.get(machine.id, 0) if machine.state == RUNNING else float("inf"),
                ),
            )
            for machine in self
            if not machine.id.startswith(BASE_PREFIX) and not machine.removed
        ]

    async def check_guests(self) -> None:
        for machine in self:
            if self.frozen:
                continue
            if machine.state == RUNNING and machine.control.throttle.is_outdated():
                self._tasks.spawn(machine.control.throttle.update())
            if machine.monitor.may_have_shut_down():
                self._tasks.spawn(machine.monitor.end_if_silent())
            elif machine.monitor.ping_is_due():
                self._tasks.spawn(machine.monitor.ping())

    async def remove_orphan_networks(self) -> None:
        listed = await self._networks.ListNetworks(network_pb2.ListNetworksRequest())
        for network in listed.networks:
            name, sandbox_id = network.sandbox_id, replacement.sandbox_of(network.sandbox_id)
            if name in self._machines or self.lock(sandbox_id).locked():
                continue
            async with self.lock(sandbox_id):
                machine = self.find(sandbox_id)
                if machine and name == replacement.name_of(machine):
                    await replacement.return_network(machine, self._networks)
                elif name not in self._machines:
                    await self._delete_network(name)

    async def _sync_later(self, machine: Machine) -> None:
        """After a power cut its disks are of use only with these. No start waits for them."""
        images = machine.record.spec.images.keys() - {layout.BASE_MEMORY}
        with suppress(FileNotFoundError):  # It has been removed since.
            await asyncio.to_thread(
                _sync, machine.folder, [*images, *_drives(machine), layout.RECORD]
            )

    async def _hand_over_network(self, machine: Machine) -> None:
        request = network_pb2.HandOverNetworkRequest(sandbox_id=machine.id, pid=machine.jail.pid)
        with suppress(CaissonError):  # If netgw is away, the namespace keeps its mount.
            await self._networks.HandOverNetwork(request, timeout=2)

    async def _delete_network(self, sandbox_id: str) -> None:
        await self._networks.DeleteNetwork(network_pb2.DeleteNetworkRequest(sandbox_id=sandbox_id))

    async def _recover(self, machine: Machine) -> None:
        async with self.lock(machine.id):
            await machine.control.recover()

    async def _watch(self, machine: Machine) -> None:
        await machine.jail.ended.wait()
        if machine.agent.end(machine.process.lost_error()):
            fields = {"sandbox": machine.id, "console": machine.jail.read_log()}
            log.warning(machine.process.lost_reason(), extra=fields)
            async with self.lock(machine.id):
                if not machine.removed:
                    with suppress(OSError):
                        await asyncio.to_thread(machine.write_record, durable=True)


def _sync(folder: Path, names: Iterable[str]) -> None:
    for path in (*(folder / name for name in names), folder, folder.parent):
        served.sync(path)


def _drives(machine: Machine) -> set[str]:
    return machine.files.keys() & layout.WRITABLE


def _environment(binding: Binding) -> dict[str, str]:
    return {**binding.env, **binding.grant.aliases, **binding.grant.placeholders}
