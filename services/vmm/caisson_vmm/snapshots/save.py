"""Writes machines and volumes to the store."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineRequest
from caisson_proto.vmm.v1.storage_pb2 import Blueprint
from caisson_vmm.host import layout
from caisson_vmm.host.locks import Locks
from caisson_vmm.images import format_disk
from caisson_vmm.machines.machine import LOST, Machine
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.objects import Draft, Objects

# The one file in an image's or a volume revision's manifest.
CONTENT = "content"


class Snapshots:
    def __init__(self, objects: Objects, scratch: Path) -> None:
        self._objects = objects
        self._scratch = scratch
        self._writing = Locks()

    async def take(self, machine: Machine, request: SnapshotMachineRequest) -> int:
        """Stores a snapshot, unless an earlier call has. Gives its size."""
        # This also finds a store that is away, before the VM is stopped.
        if await asyncio.to_thread(self._objects.exists, request.snapshot_id):
            manifest = await asyncio.to_thread(self._objects.manifest, request.snapshot_id)
            if request.hold and machine.state != LOST:
                await machine.pause()
            return manifest.stored_bytes
        # Done once for each base, and while the VM still runs.
        await asyncio.to_thread(self._put_images, machine)
        if machine.state == LOST:
            if not request.salvage:
                raise machine.lost_error()
            async with self._draft() as draft:
                size = await asyncio.to_thread(_add, draft, machine, request, {})
                await asyncio.to_thread(self._commit, draft, machine)
            return size
        machine.require_idle(request.min_idle_seconds)
        async with AsyncExitStack() as stop:
            await stop.enter_async_context(machine.stopped(hold=request.hold))
            await failpoint("vmm.snapshot.stopped")
            # A VM that is to run on waits only for this worker's disk, and not for the bucket.
            async with self._draft(offline=not request.hold) as draft:
                size = await self._capture(draft, machine, request)
                if not request.hold:
                    await stop.aclose()
                await asyncio.to_thread(self._commit, draft, machine)
            await failpoint("vmm.snapshot.stored")
        return size

    async def save_volumes(
        self, machine: Machine, revisions: Mapping[str, str], hold: bool = True
    ) -> bool:
        """Stores volumes as they are now. Says whether the guest had flushed them."""
        # Finds a store that is away, before the VM is stopped.
        await self.are_stored(revisions.values())
        async with AsyncExitStack() as stop:
            if machine.state != LOST:
                await stop.enter_async_context(machine.stopped(hold=hold))
            flushed = machine.state != LOST and machine.flushed
            async with self._draft(offline=not hold) as draft:
                await asyncio.to_thread(_add_volumes, draft, machine, revisions)
                if not hold:
                    await stop.aclose()
                await asyncio.to_thread(draft.commit)
        return flushed

    async def are_stored(self, object_ids: Iterable[str]) -> bool:
        return await asyncio.to_thread(all, map(self._objects.exists, object_ids))

    async def format_volume(self, revision_id: str, size_mib: int) -> None:
        async with self._writing.of(revision_id):
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                await format_disk(Path(folder, CONTENT), size_mib)
                await asyncio.to_thread(self._put_file, revision_id, Path(folder, CONTENT))

    async def delete(self, object_ids: Sequence[str]) -> None:
        """Waits for a volume that a scheduler which has since died asked for."""
        async with AsyncExitStack() as stack:
            for object_id in sorted(set(object_ids)):
                await stack.enter_async_context(self._writing.of(object_id))
            await asyncio.to_thread(self._objects.delete, *object_ids)

    @asynccontextmanager
    async def _draft(self, offline: bool = False) -> AsyncIterator[Draft]:
        draft = await asyncio.to_thread(self._objects.draft, offline)
        try:
            yield draft
        finally:
            await asyncio.to_thread(draft.close)

    async def _capture(
        self, draft: Draft, machine: Machine, request: SnapshotMachineRequest
    ) -> int:
        if request.disks_only:
            return await asyncio.to_thread(_add, draft, machine, request, {})
        state, memory = await machine.capture()
        await failpoint("vmm.snapshot.captured")
        with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
            Path(file.name).write_bytes(state)
            live = {layout.MEMORY: memory, layout.STATE: Delta.of_file(Path(file.name))}
            return await asyncio.to_thread(_add, draft, machine, request, live)

    def _commit(self, draft: Draft, machine: Machine) -> None:
        self._put_images(machine)  # Again, now that the draft keeps a sweep from coming between.
        draft.commit()

    def _put_images(self, machine: Machine) -> None:
        for name, image_id in machine.record.blueprint.images.items():
            self._objects.put_image(image_id, CONTENT, machine.folder / name)

    def _put_file(self, object_id: str, path: Path) -> None:
        self._objects.put(object_id, {CONTENT: Delta.of_file(path)})


def _add(
    draft: Draft, machine: Machine, request: SnapshotMachineRequest, live: dict[str, Delta]
) -> int:
    """The snapshot comes last, so that once it exists its volumes' revisions do too."""
    _add_volumes(draft, machine, request.volume_revisions)
    blueprint = Blueprint()
    blueprint.CopyFrom(machine.record.blueprint)
    blueprint.ClearField("changed")
    blueprint.disks_only = request.disks_only and machine.state != LOST
    drives = [layout.DISK, *layout.VOLUMES[: len(blueprint.volumes)]]
    files = {name: Delta.of_file(machine.folder / name) for name in drives}
    return draft.add(request.snapshot_id, files | live, blueprint).stored_bytes


def _add_volumes(draft: Draft, machine: Machine, revisions: Mapping[str, str]) -> None:
    paths = [volume.path for volume in machine.record.blueprint.volumes]
    for path, revision_id in revisions.items():
        if path not in paths:
            raise CaissonError(Reason.INVALID_ARGUMENT, f"No volume is mounted at {path}.")
        drive = machine.folder / layout.VOLUMES[paths.index(path)]
        draft.add(revision_id, {CONTENT: Delta.of_file(drive)})
