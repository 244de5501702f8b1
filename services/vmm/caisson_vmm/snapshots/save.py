"""Writes machines and volumes to the store."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from weakref import WeakKeyDictionary

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.locks import Locks
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineRequest, SnapshotMachineResponse
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest
from caisson_vmm.host import layout
from caisson_vmm.images.disks import format_disk
from caisson_vmm.machines.control import LOST
from caisson_vmm.machines.machine import Machine
from caisson_vmm.serving import drives
from caisson_vmm.snapshots import working_set
from caisson_vmm.snapshots.changes import Changes, SavedFile
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.images import is_shared
from caisson_vmm.store.keys import Key
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.pins import Pins
from caisson_vmm.store.writer import ObjectWriter


def _drives_of(machine: Machine) -> list[str]:
    return [layout.DISK, *layout.VOLUMES[: len(machine.record.spec.volumes)]]


def _by_drive(machine: Machine, revisions: Mapping[str, str]) -> dict[str, str]:
    paths = [volume.path for volume in machine.record.spec.volumes]
    for path in revisions.keys() - paths:
        raise CaissonError(Reason.INVALID_ARGUMENT, f"No volume is mounted at {path}.")
    return {layout.VOLUMES[paths.index(path)]: name for path, name in revisions.items()}


def _add_revisions(
    writer: ObjectWriter, changes: Changes, revisions: Mapping[str, str], keys: Mapping[str, Key]
) -> dict[str, Manifest]:
    manifests = {}
    for drive, stored in changes.stored(revisions).items():
        manifests[drive] = Manifest(files={CONTENT: stored})
        writer.add(revisions[drive], manifests[drive], keys[revisions[drive]])
    return manifests


class SnapshotWriter:
    def __init__(self, objects: Objects, pins: Pins, scratch: Path) -> None:
        self._objects = objects
        self._pins = pins
        self._scratch = scratch
        self._writing = Locks()
        # Only in memory, so a machine's first save after a restart reads all that it has written.
        self._saved: WeakKeyDictionary[Machine, dict[str, SavedFile]] = WeakKeyDictionary()

    async def take(
        self, machine: Machine, request: SnapshotMachineRequest
    ) -> SnapshotMachineResponse:
        """Stores a snapshot, unless an earlier call has."""
        # This also finds a store that is away, before the VM is stopped.
        if await asyncio.to_thread(self._objects.exists, request.snapshot_id):
            manifest = await asyncio.to_thread(self._objects.manifest, request.snapshot_id)
            if request.leave_paused and machine.state != LOST:
                await machine.control.pause()
            return SnapshotMachineResponse(stored_bytes=manifest.stored_bytes)
        if request.only_if_changed:
            await machine.monitor.check_for_work()
            if not await asyncio.to_thread(_has_changed, machine):
                return SnapshotMachineResponse(unchanged=True)
        revisions = _by_drive(machine, request.volume_revisions)
        keys = await self._keys_for([request.snapshot_id, *revisions.values()])
        key = keys[request.snapshot_id]
        # Done once for each base, and while the VM still runs.
        images = await asyncio.to_thread(self._put_images, machine, key)
        if not (lost := machine.state == LOST):
            machine.require_idle(request.min_idle_seconds)
        elif not request.salvage:
            raise machine.process.lost_error()
        spec = MachineSpec()
        spec.CopyFrom(machine.record.spec)
        spec.ClearField("changed")
        spec.disks_only = request.disks_only and not lost
        live = [] if lost or request.disks_only else [layout.MEMORY, layout.STATE]
        file_keys = dict.fromkeys([*_drives_of(machine), *live], key)
        async with self._saving(machine, file_keys, request.leave_paused) as save:
            writer, changes, stop = save
            stopped_at = time.monotonic()
            await stop.enter_async_context(
                _stopped(machine, request.leave_paused, request.preempted)
            )
            await failpoint("vmm.snapshot.stopped")
            # Any other save takes the drives' marks, which the next checkpoint would have gone by.
            machine.activity.may_have_changed = not request.only_if_changed
            if layout.MEMORY in file_keys:
                state, memory = await machine.capture()
                await failpoint("vmm.snapshot.captured")
                await asyncio.to_thread(changes.put_memory, memory)
                await asyncio.to_thread(changes.put_state, state, self._scratch)
            await asyncio.to_thread(changes.put_drives)
            if not request.leave_paused:
                await stop.aclose()
            stopped_seconds = time.monotonic() - stopped_at
            # The snapshot comes last, so that once it exists its volumes' revisions do too.
            _add_revisions(writer, changes, revisions, keys)
            manifest = Manifest(
                files=changes.stored(file_keys),
                spec=spec,
                image_objects=images,
                working_set=await asyncio.to_thread(working_set.recorded, machine.files),
            )
            writer.add(request.snapshot_id, manifest, key)
            await asyncio.to_thread(writer.commit)
            changes.note_committed(request.snapshot_id, manifest.files)
            await failpoint("vmm.snapshot.stored")
        return SnapshotMachineResponse(
            stored_bytes=manifest.stored_bytes,
            added_bytes=writer.added_bytes,
            stopped_seconds=stopped_seconds,
            unanswered=machine.control.unanswered,
        )

    async def save_volumes(
        self, machine: Machine, by_path: Mapping[str, str], leave_paused: bool = True
    ) -> bool:
        """Stores volumes as they are now. Says whether the guest had flushed them."""
        revisions = _by_drive(machine, by_path)
        # Finds a store that is away, before the VM is stopped.
        await self.are_stored(revisions.values())
        keys = await self._keys_for(revisions.values())
        file_keys = {drive: keys[revision_id] for drive, revision_id in revisions.items()}
        async with self._saving(machine, file_keys, leave_paused) as (writer, changes, stop):
            await stop.enter_async_context(_stopped(machine, leave_paused))
            machine.activity.may_have_changed = True
            flushed = machine.state != LOST and machine.control.flushed
            await asyncio.to_thread(changes.put_drives)
            if not leave_paused:
                await stop.aclose()
            manifests = _add_revisions(writer, changes, revisions, keys)
            await asyncio.to_thread(writer.commit)
            for drive, manifest in manifests.items():
                changes.note_committed(revisions[drive], {drive: manifest.files[CONTENT]})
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

    async def _keys_for(self, object_ids: Iterable[str]) -> dict[str, Key]:
        key_for = self._objects.keys.for_object
        return {name: await asyncio.to_thread(key_for, name) for name in object_ids}

    @asynccontextmanager
    async def _saving(
        self, machine: Machine, keys: Mapping[str, Key], leave_paused: bool
    ) -> AsyncIterator[tuple[ObjectWriter, Changes, AsyncExitStack]]:
        """Does what can be done before the VM is stopped. The stack is for the stop."""
        machine.process.require_store()
        runs_on = not leave_paused and machine.state != LOST
        writer = await asyncio.to_thread(self._objects.writer, True)
        try:
            changes = Changes(machine, writer, keys, self._saved.setdefault(machine, {}), runs_on)
            await asyncio.to_thread(changes.check_parents, self._objects, self._pins)
            if runs_on:
                await asyncio.to_thread(changes.put_early)
            async with AsyncExitStack() as stop:
                yield writer, changes, stop
        except BaseException:
            machine.activity.may_have_changed = True
            raise
        finally:
            await asyncio.to_thread(writer.close)

    def _put_images(self, machine: Machine, own: Key) -> dict[str, str]:
        spec, shared = machine.record.spec, self._objects.keys.shared()

        def put(name: str) -> str:
            file = machine.files.get(name)
            source = file.record.content if file else machine.folder / name
            key = shared if is_shared(spec, name) else own
            return self._objects.put_image(spec.images[name], source, key)

        return dict(zip(spec.images, in_parallel(put, spec.images), strict=True))


def _has_changed(machine: Machine) -> bool:
    if machine.state == LOST or machine.activity.may_have_changed or machine.activity.in_use:
        return True
    return any(drives.changed_bytes(machine.folder / name) for name in _drives_of(machine))


def _stopped(
    machine: Machine, leave_paused: bool, preempted: bool = False
) -> AbstractAsyncContextManager[None]:
    if machine.state == LOST:
        return nullcontext()
    return machine.control.stopped(leave_paused=leave_paused, preempted=preempted)
