"""Objects in a folder that one host has to itself.

Readers and writers share a lock that the sweep takes alone, so no chunk vanishes under them.
"""

import fcntl
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from caisson_lib.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.free_space import Room
from caisson_vmm.store import chunks
from caisson_vmm.store.bucket import LAYOUT
from caisson_vmm.store.chunks import CHUNKS, CorruptError
from caisson_vmm.store.folder import FolderBucket
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, chunks_of, encode, object_key
from caisson_vmm.store.objects import Draft, Objects

log = logging.getLogger(__name__)

# Writes to one file take turns, so more readers than cores only contend.
_READERS = min(len(os.sched_getaffinity(0)), 4)


class LocalObjects(Objects):
    def __init__(self, folder: Path, keep_free: int = 0) -> None:
        self.root = folder / LAYOUT
        for name in (OBJECTS, CHUNKS):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        super().__init__(FolderBucket(self.root), keep_free, _READERS)

    def ids(self) -> list[str]:
        return [entry.key.removeprefix(f"{OBJECTS}/") for entry in self._bucket.list(OBJECTS)]

    def draft(self, offline: bool = False) -> Draft:
        return _LocalDraft(self)

    def publish(self, object_id: str, manifest: Manifest) -> None:
        with self.in_use():
            self._bucket.put(object_key(object_id), encode(manifest))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._locked(fcntl.LOCK_SH):
            yield

    def touch(self, object_id: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.root / object_key(object_id))

    def last_used(self, prefix: str) -> dict[str, float]:
        times = {}
        for path in self.root.glob(f"{object_key(prefix)}*"):
            with suppress(FileNotFoundError):
                times[path.name] = path.stat().st_mtime
        return times

    def sweep(self, images_in_use: Collection[str]) -> bool:
        try:
            with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._sweep(set(images_in_use))
        except BlockingIOError:
            return False
        except (CorruptError, CaissonError) as error:
            # An unreadable manifest may be mended, and could need any chunk.
            log.error("not sweeping the store", extra={"error": str(error)})
        return True

    def _chunk(self, digest: bytes, size: int) -> memoryview:
        return chunks.checked(chunks.read_frame(self.root, digest), digest, size)

    def _sweep(self, images: set[str]) -> None:
        live: set[str] = set()
        names = os.listdir(self.root / OBJECTS)
        # Images come last, when it is known which of them snapshots need.
        for name in sorted(names, key=lambda name: name.startswith(IMAGE_PREFIX)):
            if name.startswith(".") or (name.startswith(IMAGE_PREFIX) and name not in images):
                self.delete(name)
                continue
            try:
                manifest = self.manifest(name)
            except CorruptError:
                if self.exists(name):
                    raise
                continue
            images.update(manifest.blueprint.images.values())
            live.update(digest.hex() for digest in chunks_of(manifest))
        chunks.remove_all_but(self.root, live)

    @contextmanager
    def _locked(self, operation: int) -> Iterator[None]:
        folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, operation)
            yield
        finally:
            os.close(folder)


class _LocalDraft(Draft):
    def __init__(self, objects: LocalObjects) -> None:
        super().__init__()
        self._objects = objects
        self._room = Room(objects.root, objects.keep_free)
        self._held = ExitStack()
        self._held.enter_context(objects.in_use())

    def close(self) -> None:
        self._held.close()

    def _put_chunk(self, data: bytes) -> tuple[bytes, int]:
        return chunks.write_chunk(self._objects.root, data, self._room)

    def _publish(self, object_id: str, manifest: Manifest) -> None:
        self._objects.publish(object_id, manifest)
