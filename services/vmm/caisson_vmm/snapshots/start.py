"""Starts a machine from a base or a snapshot, with its volumes."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.observability.instrument import Step
from caisson_proto.guest.v1.agent_pb2 import PrimeRequest
from caisson_proto.vmm.v1.machine_pb2 import AttachedVolume, StartMachineRequest
from caisson_proto.vmm.v1.storage_pb2 import Blueprint
from caisson_vmm.agent.start_command import start_command
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout
from caisson_vmm.host.disk_budget import require_room
from caisson_vmm.machines.boot_source import Origin
from caisson_vmm.machines.launch_retry import LaunchError, retried
from caisson_vmm.machines.machine import LOST, Machine
from caisson_vmm.machines.manager import Machines
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.snapshots.cache import Unpacked, incompatible
from caisson_vmm.snapshots.image_upgrade import NewerImages
from caisson_vmm.store.objects import Objects

log = logging.getLogger(__name__)

# What a guest writes as it boots and replays its journals.
_BOOT_BYTES = 16 << 20


def with_volumes(
    blueprint: Blueprint, volumes: Sequence[AttachedVolume], cold: bool = False
) -> Blueprint:
    """The blueprint with these volumes too. One that it has already stays, unless it is booted."""
    result = Blueprint()
    result.CopyFrom(blueprint)
    mounted = {volume.path: volume for volume in result.volumes}
    for volume in volumes:
        if volume.path not in mounted:
            result.volumes.append(volume)
        elif cold:
            mounted[volume.path].CopyFrom(volume)
        elif volume.read_only != mounted[volume.path].read_only:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"The snapshot has a volume at {volume.path} already. Choose another path.",
            )
    if len(result.volumes) > len(layout.VOLUMES):
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"A sandbox can have {len(layout.VOLUMES)} volumes, counting its snapshot's.",
        )
    return result


@dataclass
class Starter:
    driver: Driver
    machines: Machines
    bases: Bases
    unpacked: Unpacked
    objects: Objects

    async def start(self, request: StartMachineRequest) -> None:
        async with self.machines.lock(request.machine.sandbox_id):
            old = self.machines.current(request.machine)
            if old and old.record.machine.epoch == request.machine.epoch:
                if old.state == LOST:
                    raise old.lost_error()
                return
            newer = NewerImages(self.bases.images, self.machines.require_disk_space)
            try:
                await self._start(request, newer)
            except (LaunchError, OSError) as error:
                if not newer.give_up():
                    raise
                log.warning("booting with a stored agent", extra={"error": repr(error)})
                await self._start(request, newer)

    async def _start(self, request: StartMachineRequest, newer: NewerImages) -> None:
        if request.own_disks:
            await retried(partial(self._from_own_disks, request, newer))
        elif request.WhichOneof("source") == "snapshot_id":
            await self._from_snapshot(request, newer)
        else:
            async with self.bases.use(request.template, request.shape, request.tenant) as base:
                await retried(partial(self._from, base, request, newer))

    async def _from_snapshot(self, request: StartMachineRequest, newer: NewerImages) -> None:
        kernel_changed = False

        async def attempt() -> None:
            nonlocal kernel_changed
            async with self.unpacked.open(request.snapshot_id, self.driver, request.cold) as origin:
                kernel_changed = origin.kernel_changed
                await self._from(origin, request, newer)

        try:
            await retried(attempt)
        except LaunchError as error:
            if kernel_changed and error.reason != Reason.GUEST_FAULT:
                why = f"it does not restore under this host's kernel: {error.cause}"
                raise incompatible(request.snapshot_id, why) from None
            raise

    async def _from_own_disks(self, request: StartMachineRequest, newer: NewerImages) -> None:
        old = self.machines.current(request.machine)
        if not old:
            raise CaissonError(
                Reason.NOT_FOUND, f"This worker has no disk of {request.machine.sandbox_id}."
            )
        require_room(old.folder, _BOOT_BYTES)
        old.kill("it was booted again")
        await old.jail.ended.wait()
        blueprint = Blueprint()
        blueprint.CopyFrom(old.record.blueprint)
        blueprint.platform.CopyFrom(await self.driver.prepare(lambda _: None))
        blueprint.images.pop(layout.BASE_MEMORY, None)
        blueprint.ClearField("changed")
        await newer.choose(blueprint)

        def link(folder: Path) -> None:
            for name in (*blueprint.images, *layout.WRITABLE):
                (folder / name).hardlink_to(old.folder / name)
            newer.link(folder)

        async with self.machines.starting(
            request.machine, blueprint, link, request.binding, new_disks=False
        ) as machine:
            await _boot(machine)

    async def _from(self, origin: Origin, request: StartMachineRequest, newer: NewerImages) -> None:
        binding = request.binding if request.HasField("binding") else None
        blueprint = with_volumes(origin.blueprint, request.volumes, origin.cold)
        if origin.cold:
            await newer.choose(blueprint)
        held = origin.blueprint.volumes
        asked = {volume.path for volume in request.volumes}
        revisions = {
            slot: volume.revision_id
            for slot, volume in enumerate(blueprint.volumes)
            if slot >= len(held) or (origin.cold and volume.path in asked)
        }
        async with self.unpacked.volumes(revisions) as volumes:
            await failpoint("vmm.start.unpacked")
            fill = partial(self._fill, origin, volumes, newer)
            async with self.machines.starting(request.machine, blueprint, fill, binding) as machine:
                await (_boot(machine) if origin.cold else _restore(machine, revisions))
                if not binding:
                    await machine.agent.ask(PrimeRequest())

    def _fill(
        self, origin: Origin, volumes: Sequence[Path], newer: NewerImages, folder: Path
    ) -> None:
        origin.copy_to(folder, self.objects.keep_free)
        newer.link(folder)
        for volume in volumes:
            volume.replace(folder / volume.name)


async def _restore(machine: Machine, new_slots: Iterable[int]) -> None:
    with Step("restore", machine.id):
        await machine.launch(cold=False)
    for slot in new_slots:
        await machine.mount_volume(slot)


async def _boot(machine: Machine) -> None:
    with Step("boot", machine.id):
        await machine.launch(cold=True)
    for slot in range(len(machine.record.blueprint.volumes)):
        await machine.mount_volume(slot)
    # A cold boot is how files are rescued, so it must not fail for this.
    with suppress(CaissonError, TimeoutError):
        await start_command(machine.agent, machine.record.blueprint)
