"""Manifests and layers in the build cache, for all of a scope's templates.

An id includes the registry. One that an attacker runs can claim to have any digest, so it is given
only what came from it. Within a registry, the caller asks whether the repository has the digest.
"""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_vmm.builds.cache import BuildCache, find
from caisson_vmm.builds.oci.image_spec import has_digest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.delta import Delta

# None of these fails a pull, which can do without the cache.
_STORE_ERRORS = (CorruptError, CaissonError, OSError)


class BlobCache:
    def __init__(self, cache: BuildCache, folder: Path, tasks: Tasks) -> None:
        self._objects = cache.objects
        self._cache = cache
        self._folder = folder
        self._tasks = tasks
        self._storing: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(cls, cache: BuildCache, parent: Path) -> AsyncIterator["BlobCache"]:
        """Ends once all is stored, even after a failure, unless it is cancelled."""
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            async with Tasks() as tasks:
                blobs = cls(cache, Path(folder), tasks)
                try:
                    yield blobs
                except Exception:
                    await blobs._stored()
                    raise
                await blobs._stored()

    async def read(
        self,
        registry: str,
        digest: str,
        sizes: range,
        file: IO[bytes],
        allowed: Callable[[], Awaitable[bool]],
    ) -> bool:
        """Fills an empty file that has a name, or else leaves it empty."""
        object_id = self._id(registry, digest)
        if storing := self._storing.get(object_id):
            await asyncio.wait([storing])
        with suppress(*_STORE_ERRORS):
            stored = await asyncio.to_thread(find, self._objects, object_id)
            if stored is not None and stored.size in sizes and await allowed():
                await asyncio.to_thread(self._objects.fill, stored, Path(file.name))
                if await asyncio.to_thread(has_digest, file, digest):
                    return True
        file.truncate(0)
        return False

    def keep(self, registry: str, digest: str, file: IO[bytes]) -> None:
        """Stores a checked file that has a name. The build does not wait, and may remove it."""
        object_id = self._id(registry, digest)
        path = self._folder / object_id

        async def store() -> None:
            try:
                async with self._turn:
                    await asyncio.to_thread(lambda: self._cache.put(object_id, Delta.of_file(path)))
            finally:
                path.unlink()
                del self._storing[object_id]

        if object_id not in self._storing:
            file.flush()
            os.link(file.name, path)
            self._storing[object_id] = self._tasks.spawn(store())

    async def _stored(self) -> None:
        if self._storing:
            await asyncio.wait(list(self._storing.values()))

    def _id(self, registry: str, digest: str) -> str:
        return self._cache.id("blob", registry, digest)
