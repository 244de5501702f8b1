"""Snapshots as files. Machines that start from the same one share its memory's pages.

They share its disks too where there are reflinks. Elsewhere each gets its own from the store, since
a copy to copy from would take as much space again.
"""

import asyncio
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.locks import Locks
from caisson_lib.model.platforms import incompatibility, version_for
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest, Platform
from caisson_vmm.drivers.base import Driver
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import clone, has_reflinks
from caisson_vmm.machines.boot_source import BootSource, share_image
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects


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


class SnapshotCache:
    def __init__(
        self, folder: Path, objects: Objects, holders: Callable[[], Iterable[BootSource]]
    ) -> None:
        """`holders` are folders that may have a snapshot's images already."""
        self._folder = folder
        self._objects = objects
        self._holders = holders
        self._sources: dict[str, BootSource] = {}
        self._users: Counter[str] = Counter()
        self._locks = Locks()
        self._shares_disks = has_reflinks(folder)

    @asynccontextmanager
    async def open(self, snapshot_id: str, driver: Driver, cold: bool) -> AsyncIterator[BootSource]:
        """A snapshot's files, every chunk of them checked."""
        key = f"{snapshot_id}-cold" if cold else snapshot_id
        self._users[key] += 1
        try:
            manifest = None
            async with self._locks.of(key):
                if key not in self._sources:
                    manifest = await asyncio.to_thread(self._objects.manifest, snapshot_id)
                    cold = cold or manifest.spec.disks_only
                    if cold:
                        platform = await driver.prepare(lambda _: None)
                    else:
                        platform = await _prepare_resume(driver, snapshot_id, manifest)
                    saved_kernel = manifest.spec.platform.kernel
                    changed = not cold and saved_kernel not in ("", platform.kernel)
                    manifest.spec.platform.CopyFrom(platform)
                    folder = self._folder / f"{key}-{secrets.token_hex(4)}"
                    source = await asyncio.to_thread(
                        self._unpack, manifest, folder, cold, list(self._holders())
                    )
                    self._sources[key] = replace(source, kernel_changed=changed)
            if self._shares_disks:
                yield self._sources[key]
                return
            if manifest is None:
                manifest = await asyncio.to_thread(self._objects.manifest, snapshot_id)
            with tempfile.TemporaryDirectory(dir=self._folder) as own:
                await asyncio.to_thread(self._unpack_disks, manifest, Path(own))
                yield replace(self._sources[key], own_disks=Path(own))
        finally:
            self._users -= Counter([key])

    @asynccontextmanager
    async def volumes(self, revisions: Mapping[int, str]) -> AsyncIterator[list[Path]]:
        """The revision for each slot, as a file with its drive's name, for one machine to take."""
        if not revisions:
            yield []
            return
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            files = {Path(folder, layout.VOLUMES[slot]): name for slot, name in revisions.items()}
            for path, revision_id in files.items():
                await asyncio.to_thread(self._unpack_content, revision_id, path)
            yield list(files)

    async def drop_unused(self) -> None:
        """Keeps a snapshot's files only while a machine maps its memory."""
        for key, source in list(self._sources.items()):
            mapped = not source.cold and (source.folder / layout.MEMORY).stat().st_nlink > 1
            if not mapped and not self._users[key]:
                del self._sources[key]
                await asyncio.to_thread(shutil.rmtree, source.folder)

    def _unpack(
        self, manifest: Manifest, folder: Path, cold: bool, holders: list[BootSource]
    ) -> BootSource:
        spec = MachineSpec()
        spec.CopyFrom(manifest.spec)
        if cold:
            spec.images.pop(layout.BASE_MEMORY, None)
        else:
            spec.changed.extend(manifest.files[layout.MEMORY].segments)
        base = folder / layout.BASE_MEMORY if layout.BASE_MEMORY in spec.images else None
        folder.mkdir()
        try:
            with self._objects.in_use():
                for name, image_id in spec.images.items():
                    if not share_image(holders, image_id, folder / name):
                        self._objects.unpack(self._objects.image(manifest, name), folder / name)
                        (folder / name).chmod(0o444)
                if self._shares_disks:
                    self._unpack_disks(manifest, folder)
                for name, stored in manifest.files.items():
                    if name not in layout.WRITABLE and not cold:
                        if base and name == layout.MEMORY:
                            clone(base, folder / name, self._objects.keep_free)
                            self._objects.fill(stored, folder / name)
                        else:
                            self._objects.unpack(stored, folder / name)
                        (folder / name).chmod(0o444)
        except BaseException:
            shutil.rmtree(folder)
            raise
        return BootSource(folder, spec)

    def _unpack_disks(self, manifest: Manifest, folder: Path) -> None:
        for name in manifest.files.keys() & layout.WRITABLE:
            self._objects.unpack(manifest.files[name], folder / name)

    def _unpack_content(self, object_id: str, target: Path) -> None:
        self._objects.unpack(self._objects.manifest(object_id).files[CONTENT], target)
