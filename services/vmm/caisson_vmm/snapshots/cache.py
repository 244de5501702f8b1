"""Snapshots as served files. Machines that start from the same one share its memory's pages."""

import asyncio
import secrets
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.locks import Locks
from caisson_lib.base.tasks import Tasks, gather_all
from caisson_lib.model.platforms import incompatibility, version_for
from caisson_proto.vmm.v1.storage_pb2 import (
    MachineSpec,
    Manifest,
    Platform,
    ServedFile,
    StoredFile,
    WorkingSet,
)
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout, served
from caisson_vmm.machines.boot_source import BootSource, share_image
from caisson_vmm.machines.machine import Machine
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.serving.open import Serving
from caisson_vmm.snapshots import working_set
from caisson_vmm.store.chunks import may_name
from caisson_vmm.store.images import id_from_plain
from caisson_vmm.store.manifests import CONTENT, PLAIN_VERSION
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.pieces import overlaid, pages_of


def incompatible(snapshot_id: str, why: str) -> CaissonError:
    return CaissonError(
        Reason.SNAPSHOT_INCOMPATIBLE,
        f"This worker cannot run snapshot {snapshot_id}: {why}. It is intact. "
        "With `--cold`, a resume, rollback or create boots from its disk, "
        "without its processes.",
    )


async def _prepare_resume(driver: Driver, snapshot_id: str, manifest: Manifest) -> Platform:
    """Fetches the version of the VMM that wrote the snapshot."""
    if layout.STATE not in manifest.files:
        raise incompatible(snapshot_id, "it holds only the disks of a VM that was lost")
    saved, here = manifest.spec.platform, await driver.platform()
    if why := incompatibility(saved, here):
        raise incompatible(snapshot_id, why)
    return await driver.prepare(lambda _: None, version_for(saved, here))


@dataclass
class _Opened:
    snapshot_id: str
    source: BootSource
    key_id: bytes
    # Only the first start's reads reach the pager, since later ones find the pages cached.
    started: bool = False


class SnapshotCache:
    def __init__(
        self,
        folder: Path,
        objects: Objects,
        serving: Serving,
        tasks: Tasks,
        holders: Callable[[], Iterable[BootSource]],
    ) -> None:
        """`holders` are folders that may have a snapshot's images already."""
        self._folder = folder
        self._objects = objects
        self._files, self._fetcher = serving.files, serving.fetcher
        self._tasks = tasks
        self._holders = holders
        self._opened: dict[str, _Opened] = {}
        self._users: Counter[str] = Counter()
        self._locks = Locks()

    @asynccontextmanager
    async def open(self, snapshot_id: str, driver: Driver, cold: bool) -> AsyncIterator[BootSource]:
        """It has begun to fetch what a start is likely to read."""
        key = f"{snapshot_id}-cold" if cold else snapshot_id
        self._users[key] += 1
        try:
            manifest = None
            async with self._locks.of(key):
                if key not in self._opened:
                    manifest, hint = await asyncio.gather(
                        asyncio.to_thread(self._objects.manifest, snapshot_id),
                        asyncio.to_thread(self._objects.working_set, snapshot_id),
                    )
                    folder = self._folder / f"{key}-{secrets.token_hex(4)}"
                    source = await self._open(snapshot_id, manifest, hint, folder, driver, cold)
                    self._opened[key] = _Opened(snapshot_id, source, manifest.key_id)
            # Read each time, since an upgrade of the store gives an object other chunks.
            manifest = manifest or await asyncio.to_thread(self._objects.manifest, snapshot_id)
            yield replace(self._opened[key].source, drives=_drives_of(manifest))
        finally:
            self._users -= Counter([key])

    async def volumes(self, revisions: Mapping[int, str]) -> dict[str, StoredFile]:
        """The revision for each slot, by its drive's name."""
        read = (asyncio.to_thread(self._objects.manifest, name) for name in revisions.values())
        manifests = zip(revisions, await gather_all(*read), strict=True)
        return {layout.VOLUMES[slot]: manifest.files[CONTENT] for slot, manifest in manifests}

    def note_start(self, source: BootSource, machine: Machine) -> None:
        for opened in self._opened.values():
            if opened.source.folder == source.folder and not opened.started:
                opened.started = True
                if opened.key_id and not source.cold:
                    self._tasks.spawn(self._put_working_set(opened, machine))

    async def drop_unused(self) -> None:
        """Keeps a snapshot's files only while a machine maps its memory."""
        for key, opened in list(self._opened.items()):
            source = opened.source
            # This folder and the served file's own have a name for it.
            mapped = not source.cold and (source.folder / layout.MEMORY).lstat().st_nlink > 2
            if not mapped and not self._users[key]:
                del self._opened[key]
                await asyncio.to_thread(shutil.rmtree, source.folder)

    async def _open(
        self,
        snapshot_id: str,
        manifest: Manifest,
        hint: WorkingSet | None,
        folder: Path,
        driver: Driver,
        cold: bool,
    ) -> BootSource:
        spec = MachineSpec()
        spec.CopyFrom(manifest.spec)
        if cold := cold or spec.disks_only:
            spec.platform.CopyFrom(await driver.prepare(lambda _: None))
            spec.images.pop(layout.BASE_MEMORY, None)
        else:
            spec.platform.CopyFrom(await _prepare_resume(driver, snapshot_id, manifest))
        folder.mkdir()
        try:
            records = await self._images(manifest, spec, folder)
            works = [self._files.serve(folder / name, each) for name, each in records.items()]
            if not cold:
                records[layout.MEMORY], base = self._memory(manifest, records, folder)
                works.append(
                    self._files.serve(folder / layout.MEMORY, records[layout.MEMORY], base)
                )
            records |= {name: file.record for name, file in self._files.in_folder(folder).items()}
            records |= {name: ServedFile(content=d) for name, d in _drives_of(manifest).items()}
            hint = hint or manifest.working_set
            self._fetcher.prefetch(working_set.first_chunks(records, hint))
            state = [] if cold else [asyncio.to_thread(self._unpack_state, manifest, folder)]
            await gather_all(*state, *works)
        except BaseException:
            shutil.rmtree(folder)
            raise
        if not cold:
            runs = working_set.to_read_ahead(records[layout.MEMORY], hint, self._objects.cache)
            self._files.read_ahead(folder / layout.MEMORY, runs)
        saved_kernel = manifest.spec.platform.kernel
        changed = not cold and saved_kernel not in ("", spec.platform.kernel)
        return BootSource(folder, spec, kernel_changed=changed)

    async def _images(
        self, manifest: Manifest, spec: MachineSpec, folder: Path
    ) -> dict[str, ServedFile]:
        """Links those that this worker has, and gives the records of the others.

        Those of version 1 get their new ids in `spec`.
        """

        async def read(names: list[str]) -> dict[str, StoredFile]:
            reads = (asyncio.to_thread(self._objects.image, manifest, name) for name in names)
            return dict(zip(names, await gather_all(*reads), strict=True))

        def may_link(holder: BootSource, name: str) -> bool:
            """Another tenant's chunks could not be fetched once its key is gone."""
            file = self._files.at(holder.folder / name)
            return not file or all(may_name(manifest.key_id, chunk) for chunk in file.chunks)

        def link(name: str) -> bool:
            image_id = spec.images[name]
            same = (h for h in self._holders() if h.spec.images.get(name) == image_id)
            return share_image((h for h in same if may_link(h, name)), image_id, folder / name)

        plain = await read([*spec.images] if manifest.format_version == PLAIN_VERSION else [])
        for name, image in plain.items():
            spec.images[name] = id_from_plain(spec.images[name], image)
        names = [name for name in spec.images if not link(name)]
        found = plain or await read(names)
        return {name: ServedFile(content=found[name]) for name in names}

    def _memory(
        self, manifest: Manifest, images: Mapping[str, ServedFile], folder: Path
    ) -> tuple[ServedFile, Path | None]:
        """Its record, and its base's file if that is a plain one."""
        content, path = manifest.files[layout.MEMORY], folder / layout.BASE_MEMORY
        base = file.record if (file := self._files.at(path)) else images.get(layout.BASE_MEMORY)
        if not base:
            return ServedFile(content=content), path if path.exists() else None
        rest = overlaid(content.size, base.content.segments, [], pages_of(content.segments))
        return ServedFile(content=content, base=rest), None

    def _unpack_state(self, manifest: Manifest, folder: Path) -> None:
        self._objects.unpack(manifest.files[layout.STATE], folder / layout.STATE)
        (folder / layout.STATE).chmod(0o444)

    async def _put_working_set(self, opened: _Opened, machine: Machine) -> None:
        latest = WorkingSet()
        for _ in range(served.RECORDING_SECONDS * 4):
            await asyncio.sleep(0.25)
            found = working_set.recorded(machine.files)
            if machine.jail.ended.is_set():
                break
            latest = found

        def put() -> None:
            key = self._objects.keys.by_id(opened.key_id)
            self._objects.put_working_set(opened.snapshot_id, latest, key)

        if latest.files:
            with suppress(CaissonError, CorruptError, OSError):  # It is only a hint.
                await asyncio.to_thread(put)


def _drives_of(manifest: Manifest) -> dict[str, StoredFile]:
    return {name: manifest.files[name] for name in manifest.files.keys() & layout.WRITABLE}
