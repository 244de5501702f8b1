"""The new template's disk, as far as the build has come: in the store, and perhaps in its VM.

A step's key includes the content of the disk before it, so a hit is never from another history.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_proto.vmm.v1.builder_pb2 import RunBuildRequest
from caisson_proto.vmm.v1.storage_pb2 import Manifest, StoredFile
from caisson_vmm.builds import cache
from caisson_vmm.builds.build_vm import BuildVm
from caisson_vmm.builds.deps import BuildDeps
from caisson_vmm.builds.in_guest import TEMPLATE
from caisson_vmm.builds.log import BuildLog
from caisson_vmm.images.disks import format_disk
from caisson_vmm.model.errors import BuildError
from caisson_vmm.store.manifests import CONTENT

CACHED = "Taken from the cache"


class BuildDisk:
    def __init__(self, deps: BuildDeps, request: RunBuildRequest, log: BuildLog) -> None:
        self.vm = BuildVm(deps.machines, request.machine, log)
        self.size_mib = deps.settings.vmm.template_disk_mib
        self.use_cache = not request.recipe.no_cache
        self.stored = StoredFile()
        self._deps = deps
        self._objects = deps.objects
        self._scope = request.scope
        self._log = log
        # An object that keeps the disk's chunks, whatever becomes of the cache.
        self._pin = cache.cache_id(request.scope, "pin", request.object_id)
        self._in_vm = False

    async def close(self) -> None:
        with suppress(CaissonError):  # It expires with the cache.
            await asyncio.to_thread(self._objects.delete, self._pin)

    async def reuse_or_make(self, inputs: object, make: Callable[[str], Awaitable[None]]) -> None:
        """`make` stores the disk under the id that it is given."""
        object_id = cache.cache_id(self._scope, inputs)

        def reuse() -> bool:
            with self._objects.in_use():
                if (found := cache.find(self._objects, object_id)) is not None:
                    self.keep(found)
                return found is not None

        if self.use_cache and not self._in_vm and await asyncio.to_thread(reuse):
            self._log.say(CACHED)
        else:
            await make(object_id)

    async def begin_empty(self) -> None:
        await self.vm.attach(TEMPLATE, partial(format_disk, size_mib=self.size_mib, journal=False))

    async def run_job(self, job: Mapping[str, object], upload: StoredFile | None = None) -> None:
        async def run(object_id: str) -> None:
            if not self._in_vm:
                await self.vm.attach(TEMPLATE, partial(self.fill, self.stored))
            if upload:
                async with self.opened(upload) as file:
                    await self.send(job, file)
            else:
                await self.vm.run_job(job)
            await failpoint("vmm.build.performed")
            await self.capture(object_id)

        inputs = [cache.content_digest(each) for each in (self.stored, upload or StoredFile())]
        await self.reuse_or_make([inputs, job], run)

    def discard_changes(self) -> None:
        """Those since the disk was last stored."""
        self._in_vm = False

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

    async def capture(self, object_id: str = "") -> None:
        async with self.vm.drive(TEMPLATE) as path:
            await asyncio.to_thread(self.store, object_id or self._pin, path)
        self._in_vm = True

    def store(self, object_id: str, path: Path) -> None:
        """Blocks."""
        with self._objects.in_use():
            self.keep(cache.put(self._objects, self._scope, object_id, path))

    def keep(self, disk: StoredFile) -> None:
        """Blocks."""
        kept = cache.publish(self._objects, self._scope, self._pin, Manifest(files={CONTENT: disk}))
        self.stored, self._in_vm = kept.files[CONTENT], False

    async def fill(self, stored: StoredFile, target: Path) -> None:
        await asyncio.to_thread(self._objects.fill, stored, target)

    async def upload(self, name: str) -> StoredFile:
        object_id = cache.upload_id(self._scope, name)
        if (found := await asyncio.to_thread(cache.find, self._objects, object_id)) is None:
            raise BuildError(f"There is no upload {name!r}. Upload it before the build starts.")
        return found

    @asynccontextmanager
    async def opened(self, upload: StoredFile) -> AsyncIterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(dir=self._deps.scratch.folder) as file:
            await self.fill(upload, Path(file.name))
            yield file
