"""The new template's disk, as far as the build has come: in the store, and perhaps in its VM.

A step's key includes the content of the disk before it, so a hit is never from another history.
Each disk is stored as its changes to the one before, so templates name the chunks of their base.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.storage_pb2 import Manifest, StoredFile
from caisson_vmm.builds.build_vm import BuildVm
from caisson_vmm.builds.cache import BuildCache, content_digest, find
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.drive_changes import DriveChanges
from caisson_vmm.builds.in_guest import TEMPLATE
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.images.disks import format_disk
from caisson_vmm.model.errors import BuildError
from caisson_vmm.store.manifests import CONTENT

CACHED = "Taken from the cache"


class BuildDisk:
    def __init__(
        self, deps: BuildDeps, cache: BuildCache, request: RunBuildRequest, log: BuildLog
    ) -> None:
        self.cache = cache
        self.vm = BuildVm(deps.machines, request.machine, log)
        self.size_mib = deps.settings.vmm.template_disk_mib
        self.use_cache = not request.recipe.no_cache
        self.stored = StoredFile()
        self._deps = deps
        self._objects = deps.objects
        self._log = log
        # An object that keeps the disk's chunks, whatever becomes of the cache.
        self._pin = cache.id("pin", request.object_id)
        # While the VM has the disk.
        self._changes: DriveChanges | None = None

    async def close(self) -> None:
        with suppress(CaissonError):  # It expires with the cache.
            await asyncio.to_thread(self._objects.delete, self._pin)

    async def reuse(self, inputs: object) -> bool:
        """Takes the disk that the cache has for these, if it has one."""

        def take() -> bool:
            with self._objects.in_use():
                if (found := find(self._objects, self.cache.id(inputs))) is not None:
                    self.keep(found)
                return found is not None

        return await asyncio.to_thread(take)

    async def offer(self, inputs: object, replace: bool) -> None:
        """Caches the disk. Builds that made it at once all go on from the first one's."""
        object_id = self.cache.id(inputs)
        async with self._deps.publishing.of(object_id):
            if replace or not await self.reuse(inputs):
                manifest = Manifest(files={CONTENT: self.stored})
                await asyncio.to_thread(self.cache.publish, object_id, manifest)

    async def reuse_or_make(self, inputs: object, make: Callable[[], Awaitable[None]]) -> None:
        """`make` stores the disk."""
        if self.use_cache and await self.reuse(inputs):
            self._log.say(CACHED)
        else:
            await make()
            await self.offer(inputs, replace=not self.use_cache)

    async def begin_empty(self) -> None:
        async def format_drive(path: Path) -> None:
            await format_disk(path, self.size_mib, journal=False)
            self._changes = DriveChanges(path)

        await self.vm.attach(TEMPLATE, format_drive)

    async def mount(self) -> None:
        """Gives the VM the disk as it was last stored."""

        async def fill_drive(path: Path) -> None:
            await self.fill(self.stored, path)
            self._changes = await asyncio.to_thread(DriveChanges, path, self.stored)

        if not self._changes:
            await self.vm.attach(TEMPLATE, fill_drive)

    async def run_job(self, job: Mapping[str, object], upload: StoredFile | None = None) -> None:
        async def run() -> None:
            await self.mount()
            if upload:
                async with self.opened(upload) as file:
                    await self.send(job, file)
            else:
                await self.vm.run_job(job)
            await failpoint("vmm.build.performed")
            await self.capture()

        inputs = [content_digest(each) for each in (self.stored, upload or StoredFile())]
        await self.reuse_or_make([inputs, job], run)

    def discard_changes(self) -> None:
        """Those since the disk was last stored."""
        self._changes = None

    async def send(self, job: Mapping[str, object], file: IO[bytes], used: int = 0) -> int:
        """Gives the tools an archive, and returns its size once unpacked."""
        sent = 0
        chunks = self._deps.scratch.unpacked(file, "What the archives unpack to", used)

        async def counted() -> AsyncIterator[bytes]:
            nonlocal sent
            async with aclosing(chunks):
                async for chunk in chunks:
                    sent += len(chunk)
                    yield chunk

        await self.vm.run_job(job, counted())
        return sent

    async def capture(self) -> None:
        assert self._changes
        async with self.vm.drive(TEMPLATE) as path:
            await asyncio.to_thread(self.store, self._changes)
            self._changes = await asyncio.to_thread(DriveChanges, path, self.stored)

    def store(self, changes: DriveChanges) -> None:
        """Blocks."""
        self.stored, self._changes = self.cache.put(self._pin, changes.delta()), None

    def keep(self, disk: StoredFile) -> None:
        """Blocks."""
        kept = self.cache.publish(self._pin, Manifest(files={CONTENT: disk}))
        self.stored, self._changes = kept.files[CONTENT], None

    async def fill(self, stored: StoredFile, target: Path) -> None:
        await asyncio.to_thread(self._objects.fill, stored, target)

    async def upload(self, name: str) -> StoredFile:
        object_id = self.cache.upload_id(name)
        if (found := await asyncio.to_thread(find, self._objects, object_id)) is None:
            raise BuildError(f"There is no upload {name!r}. Upload it before the build starts.")
        return found

    @asynccontextmanager
    async def opened(self, upload: StoredFile) -> AsyncIterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(dir=self._deps.scratch.folder) as file:
            await self.fill(upload, Path(file.name))
            yield file
