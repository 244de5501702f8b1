"""Writes machines and volumes to the store."""

import asyncio
import tempfile
from collections.abc import Mapping
from pathlib import Path

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.faults import fault_point
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineRequest
from caisson_proto.vmm.v1.storage_pb2 import Blueprint
from caisson_vmm import layout
from caisson_vmm.images import format_disk
from caisson_vmm.locks import Locks
from caisson_vmm.machine import LOST, Machine
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.objects import Objects

# The one file in an image's or a volume revision's manifest.
CONTENT = "content"


class Snapshots:
    def __init__(self, objects: Objects, scratch: Path) -> None:
        self._objects = objects
        self._scratch = scratch
        self._writing = Locks()

    async def take(self, machine: Machine, request: SnapshotMachineRequest) -> int:
        """Stores a snapshot, unless an earlier call has. Gives its size."""
        if self._objects.exists(request.snapshot_id):
            if request.hold and machine.state != LOST:
                await machine.pause()
            return self._objects.manifest(request.snapshot_id).stored_bytes
        # Done once for each base, and while the VM still runs.
        await asyncio.to_thread(self._put_images, machine)
        if machine.state == LOST:
            if not request.salvage:
                raise machine.lost_error()
            await self.save_volumes(machine, request.volume_revisions)
            return await asyncio.to_thread(self._put, request.snapshot_id, machine, {})
        machine.require_idle(request.min_idle_seconds)
        async with machine.stopped(hold=request.hold):
            await fault_point("vmm.snapshot.stopped")
            if request.disks_only:
                await asyncio.to_thread(self._put_volumes, machine, request.volume_revisions)
                return await asyncio.to_thread(self._put, request.snapshot_id, machine, {}, True)
            state, memory = await machine.capture()
            await asyncio.to_thread(self._put_volumes, machine, request.volume_revisions)
            await fault_point("vmm.snapshot.captured")
            with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
                Path(file.name).write_bytes(state)
                live = {layout.MEMORY: memory, layout.STATE: Delta.of_file(Path(file.name))}
                size = await asyncio.to_thread(self._put, request.snapshot_id, machine, live)
            await fault_point("vmm.snapshot.stored")
        return size

    async def save_volumes(self, machine: Machine, revisions: Mapping[str, str]) -> None:
        """Stores volumes as they are now, and leaves the machine stopped."""
        if machine.state == LOST:
            await asyncio.to_thread(self._put_volumes, machine, revisions)
            return
        async with machine.stopped(hold=True):
            await asyncio.to_thread(self._put_volumes, machine, revisions)

    async def format_volume(self, revision_id: str, size_mib: int) -> None:
        async with self._writing.of(revision_id):
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                await format_disk(Path(folder, CONTENT), size_mib)
                await asyncio.to_thread(self._put_file, revision_id, Path(folder, CONTENT))

    async def delete(self, object_id: str) -> None:
        """Waits for a volume that a scheduler which has since died asked for."""
        async with self._writing.of(object_id):
            self._objects.delete(object_id)

    def _put(
        self, snapshot_id: str, machine: Machine, live: dict[str, Delta], disks_only: bool = False
    ) -> int:
        blueprint = Blueprint()
        blueprint.CopyFrom(machine.record.blueprint)
        blueprint.ClearField("changed")
        blueprint.disks_only = disks_only
        drives = [layout.DISK, *layout.VOLUMES[: len(blueprint.volumes)]]
        files = {name: Delta.of_file(machine.folder / name) for name in drives}
        with self._objects.in_use():
            self._put_images(machine)  # Again, now that no sweep can come between.
            return self._objects.put(snapshot_id, files | live, blueprint).stored_bytes

    def _put_images(self, machine: Machine) -> None:
        for name, image_id in machine.record.blueprint.images.items():
            if not self._objects.exists(image_id):
                self._put_file(image_id, machine.folder / name)

    def _put_volumes(self, machine: Machine, revisions: Mapping[str, str]) -> None:
        paths = [volume.path for volume in machine.record.blueprint.volumes]
        for path, revision_id in revisions.items():
            if path not in paths:
                raise CaissonError(Reason.INVALID_ARGUMENT, f"No volume is mounted at {path}.")
            self._put_file(revision_id, machine.folder / layout.VOLUMES[paths.index(path)])

    def _put_file(self, object_id: str, path: Path) -> None:
        self._objects.put(object_id, {CONTENT: Delta.of_file(path)})
