"""Starts a machine from a base or a snapshot, with its volumes."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import gather_all
from caisson_lib.observability.instrument import Step
from caisson_proto.vmm.v1.machine_pb2 import StartMachineRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, ServedFile
from caisson_vmm.agent.start_command import start_command
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout
from caisson_vmm.host.disk_budget import require_space
from caisson_vmm.host.sparse import share
from caisson_vmm.machines import disk_growth
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.machines.control import LOST
from caisson_vmm.machines.machine import Machine, retry_launch
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.errors import LaunchError
from caisson_vmm.model.shapes import shape_at_start
from caisson_vmm.model.volumes import with_volumes
from caisson_vmm.serving.files import ServedFiles
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.snapshots.cache import SnapshotCache, incompatible
from caisson_vmm.snapshots.disk_copy import copy_files
from caisson_vmm.snapshots.image_upgrade import ImageUpgrade

# What a guest writes as it boots and replays its journals.
_BOOT_BYTES = 16 << 20


@dataclass
class Starter:
    driver: Driver
    machines: MachineManager
    bases: Bases
    cache: SnapshotCache
    files: ServedFiles
    keep_free: int

    async def start(self, request: StartMachineRequest) -> None:
        async with self.machines.lock(request.machine.sandbox_id):
            old = self.machines.current(request.machine)
            if old and old.record.machine.epoch == request.machine.epoch:
                if old.state == LOST:
                    raise old.process.lost_error()
                return
            upgrade = ImageUpgrade(self.bases.images, self.machines.require_disk_space)
            try:
                await self._start(request, upgrade)
            except (LaunchError, OSError) as error:
                if not upgrade.give_up(error):
                    raise
                await self._start(request, upgrade)

    async def _start(self, request: StartMachineRequest, upgrade: ImageUpgrade) -> None:
        if request.own_disks:
            await retry_launch(partial(self._from_own_disks, request, upgrade))
        elif request.WhichOneof("source") == "snapshot_id":
            await self._from_snapshot(request, upgrade)
        else:
            async with self.bases.use(request.template, request.shape, request.tenant) as base:
                await retry_launch(partial(self._from, base, request, upgrade))

    async def _from_snapshot(self, request: StartMachineRequest, upgrade: ImageUpgrade) -> None:
        kernel_changed = False

        async def attempt() -> None:
            nonlocal kernel_changed
            async with self.cache.open(request.snapshot_id, self.driver, request.cold) as source:
                kernel_changed = source.kernel_changed
                try:
                    machine = await self._from(source, request, upgrade)
                except disk_growth.CannotGrowError:
                    if not source.cold:
                        raise
                    machine = await self._from(source, request, upgrade, copies_files=True)
                self.cache.note_start(source, machine)

        try:
            await retry_launch(attempt)
        except LaunchError as error:
            if kernel_changed and error.reason != Reason.GUEST_FAULT:
                why = f"it does not restore under this host's kernel: {error.cause}"
                raise incompatible(request.snapshot_id, why) from None
            raise

    async def _from_own_disks(self, request: StartMachineRequest, upgrade: ImageUpgrade) -> None:
        old = self.machines.current(request.machine)
        if not old:
            raise CaissonError(
                Reason.NOT_FOUND, f"This worker has no disk of {request.machine.sandbox_id}."
            )
        require_space(old.folder, _BOOT_BYTES)
        old.process.kill("it was booted again")
        await old.jail.ended.wait()
        spec = MachineSpec()
        spec.CopyFrom(old.record.spec)
        spec.platform.CopyFrom(await self.driver.prepare(lambda _: None))
        spec.images.pop(layout.BASE_MEMORY, None)
        spec.ClearField("changed")
        # A resize may have been under way when the VM was lost.
        had_mib = spec.shape.disk_mib
        spec.shape.MergeFrom(request.shape)
        spec.shape.disk_mib = max(spec.shape.disk_mib, had_mib)
        await upgrade.choose(spec)

        def link(folder: Path) -> None:
            for name in (*spec.images, *layout.WRITABLE):
                share(old.folder / name, folder / name)
            upgrade.link(folder)

        async with self.machines.starting(
            request.machine,
            spec,
            lambda folder: asyncio.to_thread(link, folder),
            request.binding,
            new_disks=False,
        ) as machine:
            await _boot(machine)
            if spec.shape.disk_mib > had_mib:
                with suppress(disk_growth.CannotGrowError):  # Its files matter more.
                    await disk_growth.extend(machine)

    async def _from(
        self,
        source: BootSource,
        request: StartMachineRequest,
        upgrade: ImageUpgrade,
        copies_files: bool = False,
    ) -> Machine:
        binding = request.binding if request.HasField("binding") else None
        spec = with_volumes(source.spec, request.volumes, source.cold)
        spec.shape.CopyFrom(shape_at_start(source.spec.shape, request.shape, source.cold))
        copies_files |= spec.shape.disk_mib < source.spec.shape.disk_mib
        grows = spec.shape.disk_mib > source.spec.shape.disk_mib and not copies_files
        if source.cold:
            await upgrade.choose(spec)
        held = source.spec.volumes
        asked = {volume.path for volume in request.volumes}
        revisions = {
            slot: volume.revision_id
            for slot, volume in enumerate(spec.volumes)
            if slot >= len(held) or (source.cold and volume.path in asked)
        }
        drives = {**source.drives, **await self.cache.volumes(revisions)}
        to_copy = drives.pop(layout.DISK) if copies_files else None
        await failpoint("vmm.start.unpacked")

        def link(folder: Path) -> None:
            source.copy_to(folder, self.keep_free)
            upgrade.link(folder)

        async def fill(folder: Path) -> None:
            if layout.DISK not in source.drives:
                await self.files.copy_drive(source.folder / layout.DISK, folder / layout.DISK)
            records = {name: ServedFile(content=d, writable=True) for name, d in drives.items()}
            await gather_all(*(self.files.serve(folder / name, r) for name, r in records.items()))
            await asyncio.to_thread(link, folder)
            if to_copy:
                (folder / layout.DISK).unlink()
                await copy_files(self.machines, self.files, to_copy, spec, folder)

        async with self.machines.starting(request.machine, spec, fill, binding) as machine:
            # A base's files are pinned already, and a start from one must not need the store.
            new = machine.files.keys() if source.drives else drives.keys()
            await gather_all(
                self.files.pin(machine.files[name] for name in new),
                _boot(machine, grows) if source.cold else _restore(machine, revisions, grows),
            )
            if not binding:
                await machine.agent.warm_up()
        return machine


async def _restore(machine: Machine, new_slots: Iterable[int], grows: bool) -> None:
    with Step("restore", machine.id):
        await machine.launch(cold=False)
    if grows:
        await disk_growth.extend(machine)
    for slot in new_slots:
        await machine.mount_volume(slot)


async def _boot(machine: Machine, grows: bool = False) -> None:
    with Step("boot", machine.id):
        await machine.launch(cold=True)
    if grows:
        await disk_growth.extend(machine)
    for slot in range(len(machine.record.spec.volumes)):
        await machine.mount_volume(slot)
    # A cold boot is how files are rescued, so it must not fail for this.
    with suppress(CaissonError, TimeoutError):
        await start_command(machine.agent, machine.record.spec)
