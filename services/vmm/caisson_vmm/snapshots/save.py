"""Writes machines and volumes to the store."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.locks import Locks
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineRequest
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest
from caisson_vmm.host import layout
from caisson_vmm.images.disks import format_disk
from caisson_vmm.machines.control import LOST
from caisson_vmm.machines.machine import Machine
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.keys import Key
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.writer import ObjectWriter


class SnapshotWriter:
    def __init__(self, objects: Objects, scratch: Path) -> None:
        self._objects = objects
        self._scratch = scratch
        self._writing = Locks()

    async def take(self, machine: Machine, request: SnapshotMachineRequest) -> int:
        """Stores a snapshot, unless an earlier call has. Gives its size."""
        # This also finds a store that is away, before the VM is stopped.
        if await asyncio.to_thread(self._objects.exists, request.snapshot_id):
            manifest = await asyncio.to_thread(self._objects.manifest, request.snapshot_id)
            if request.leave_paused and machine.state != LOST:
                await machine.control.pause()
            return manifest.stored_bytes
        # Done once for each base, and while the VM still runs.
        keys = {
            name: await asyncio.to_thread(self._objects.keys.for_object, name)
            for name in (request.snapshot_id, *request.volume_revisions.values())
        }
        images = await asyncio.to_thread(self._put_images, machine, keys[request.snapshot_id])
        if not (lost := machine.state == LOST):
            machine.require_idle(request.min_idle_seconds)
        elif not request.salvage:
            raise machine.process.lost_error()
        async with self._stopped_writer(
            machine, request.leave_paused or lost, snapshot=True
        ) as writer:
            await failpoint("vmm.snapshot.stopped")
            if lost or request.disks_only:
                return await asyncio.to_thread(_add, writer, machine, request, keys, images, {})
            state, memory = await machine.capture()
            await failpoint("vmm.snapshot.captured")
            with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
                Path(file.name).write_bytes(state)
                live = {layout.MEMORY: memory, layout.STATE: Delta.of_file(Path(file.name))}
                return await asyncio.to_thread(_add, writer, machine, request, keys, images, live)

    async def save_volumes(
        self, machine: Machine, revisions: Mapping[str, str], leave_paused: bool = True
    ) -> bool:
        """Stores volumes as they are now. Says whether the guest had flushed them."""
        # Finds a store that is away, before the VM is stopped.
        await self.are_stored(revisions.values())
        keys = {
            name: await asyncio.to_thread(self._objects.keys.for_object, name)
            for name in revisions.values()
        }
        async with self._stopped_writer(machine, leave_paused) as writer:
            flushed = machine.state != LOST and machine.control.flushed
            await asyncio.to_thread(_add_volumes, writer, machine, revisions, keys)
        return flushed

    async def are_stored(self, object_ids: Iterable[str]) -> bool:
        return await asyncio.to_thread(all, map(self._objects.exists, object_ids))

    async def format_volume(self, revision_id: str, size_mib: int) -> None:
        async with self._writing.of(revision_id):
            key = await asyncio.to_thread(self._objects.keys.for_object, revision_id)
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                await format_disk(Path(folder, CONTENT), size_mib)
                files = {CONTENT: await asyncio.to_thread(Delta.of_file, Path(folder, CONTENT))}
                await asyncio.to_thread(self._objects.put, revision_id, files, key)

    async def delete(self, object_ids: Sequence[str]) -> None:
        """Waits for a volume that a scheduler which has since died asked for."""
        async with AsyncExitStack() as stack:
            for object_id in sorted(set(object_ids)):
                await stack.enter_async_context(self._writing.of(object_id))
            await asyncio.to_thread(self._objects.delete, *object_ids)

    @asynccontextmanager
    async def _stopped_writer(
        self, machine: Machine, leave_paused: bool, snapshot: bool = False
    ) -> AsyncIterator[ObjectWriter]:
        """Stops the VM, unless it is lost, and commits what the block adds."""
        async with AsyncExitStack() as stop:
            if machine.state != LOST:
                await stop.enter_async_context(machine.control.stopped(leave_paused=leave_paused))
            # A VM that is to run on waits only for this worker's disk, and not for the bucket.
            writer = await asyncio.to_thread(self._objects.writer, True)
            try:
                yield writer
                if not leave_paused:
                    await stop.aclose()
                await asyncio.to_thread(writer.commit)
            finally:
                await asyncio.to_thread(writer.close)
            if snapshot:
                await failpoint("vmm.snapshot.stored")

    def _put_images(self, machine: Machine, key: Key) -> dict[str, str]:
        return {
            name: self._objects.put_image(image_id, machine.folder / name, key)
            for name, image_id in machine.record.spec.images.items()
        }


def _add(
    writer: ObjectWriter,
    machine: Machine,
    request: SnapshotMachineRequest,
    keys: Mapping[str, Key],
    images: Mapping[str, str],
    live: dict[str, Delta],
) -> int:
    """The snapshot comes last, so that once it exists its volumes' revisions do too."""
    _add_volumes(writer, machine, request.volume_revisions, keys)
    spec = MachineSpec()
    spec.CopyFrom(machine.record.spec)
    spec.ClearField("changed")
    spec.disks_only = request.disks_only and machine.state != LOST
    drives = [layout.DISK, *layout.VOLUMES[: len(spec.volumes)]]
    files = {name: Delta.of_file(machine.folder / name) for name in drives}
    key = keys[request.snapshot_id]
    stored = {name: writer.put_file(delta, key) for name, delta in (files | live).items()}
    writer.add(
        request.snapshot_id,
        manifest := Manifest(files=stored, spec=spec, image_objects=images),
        key,
    )
    writer.commit()
    return manifest.stored_bytes


def _add_volumes(
    writer: ObjectWriter, machine: Machine, revisions: Mapping[str, str], keys: Mapping[str, Key]
) -> None:
    paths = [volume.path for volume in machine.record.spec.volumes]
    for path, revision_id in revisions.items():
        if path not in paths:
            raise CaissonError(Reason.INVALID_ARGUMENT, f"No volume is mounted at {path}.")
        drive = machine.folder / layout.VOLUMES[paths.index(path)]
        stored = writer.put_file(Delta.of_file(drive), keys[revision_id])
        writer.add(revision_id, Manifest(files={CONTENT: stored}), keys[revision_id])
