"""Objects in a folder that one process has to itself. `gc/local.py` collects its garbage."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store import chunks
from caisson_vmm.store.buckets.base import LAYOUT, Entry
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import CHUNKS
from caisson_vmm.store.gc.local import LocalCollector, needs_of
from caisson_vmm.store.manifests import OBJECTS, encode, object_key
from caisson_vmm.store.objects import Objects, ObjectWriter

log = logging.getLogger(__name__)

# Writes to one file take turns, so more readers than cores only contend.
_READERS = min(len(os.sched_getaffinity(0)), 4)


class LocalObjects(Objects):
    def __init__(self, folder: Path, keep_free: int = 0) -> None:
        self.root = folder / LAYOUT
        for name in (OBJECTS, CHUNKS):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        bucket = FolderBucket(self.root)
        super().__init__(bucket, keep_free, _READERS)
        self.gc = LocalCollector(bucket)

    def ids(self) -> list[str]:
        return [entry.key.removeprefix(f"{OBJECTS}/") for entry in self._bucket.list(OBJECTS)]

    def writer(self, defer_upload: bool = False) -> ObjectWriter:
        return _LocalWriter(self)

    def publish(self, object_id: str, manifest: Manifest) -> None:
        with self._replacing([object_id], needs_of(manifest)):
            self._bucket.put(object_key(object_id), encode(manifest))

    def delete(self, *object_ids: str) -> None:
        with self._replacing(object_ids):
            super().delete(*object_ids)

    def in_use(self) -> AbstractContextManager[object]:
        return self.gc.pin()

    def touch(self, object_id: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.root / object_key(object_id))

    def last_used(self, prefix: str) -> dict[str, float]:
        times = {}
        for path in self.root.glob(f"{object_key(prefix)}*"):
            with suppress(FileNotFoundError):
                times[path.name] = path.stat().st_mtime
        return times

    def collect_garbage(self, images_in_use: Collection[str]) -> bool:
        try:
            return self.gc.run(images_in_use)
        except (CorruptError, CaissonError) as error:
            # An unreadable manifest may be repaired, and could need any chunk.
            log.error("not collecting the store's garbage", extra={"error": str(error)})
            return True

    def _chunk(self, digest: bytes, size: int) -> memoryview:
        return chunks.checked(chunks.read_frame(self.root, digest), digest, size)

    def _stored_image(self, image_id: str) -> Entry | None:
        self.gc.add([image_id])
        return super()._stored_image(image_id)

    @contextmanager
    def _replacing(
        self, object_ids: Collection[str], needs: Collection[str] = ()
    ) -> Iterator[None]:
        """Whoever may have read the manifests before they change keeps what they named."""
        named = set(object_ids)
        for object_id in object_ids:
            with suppress(CorruptError, CaissonError):
                named |= needs_of(self.manifest(object_id))
        with self.gc.pin() as own:
            self.gc.add([*named, *needs], own)
            try:
                yield
            finally:
                self.gc.add(named)


class _LocalWriter(ObjectWriter):
    def __init__(self, objects: LocalObjects) -> None:
        super().__init__()
        self._objects = objects
        self._budget = DiskBudget(objects.root, objects.keep_free)
        self._exits = ExitStack()
        self._pin = self._exits.enter_context(objects.gc.pin())

    def close(self) -> None:
        self._exits.close()

    def _put_chunk(self, data: bytes) -> tuple[bytes, int]:
        digest = hashlib.sha256(data).digest()
        self._objects.gc.add([digest.hex()], self._pin)
        return digest, chunks.write_chunk(self._objects.root, digest, data, self._budget)

    def _publish(self, object_id: str, manifest: Manifest) -> None:
        self._objects.publish(object_id, manifest)
