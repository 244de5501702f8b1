"""Objects in a folder that one process has to itself."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.host.disk_budget import Room
from caisson_vmm.store import chunks
from caisson_vmm.store.buckets.base import LAYOUT, Entry
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import CHUNKS, CorruptError
from caisson_vmm.store.gc.local import Holds
from caisson_vmm.store.manifests import (
    IMAGE_PREFIX,
    OBJECTS,
    chunks_of,
    decode,
    encode,
    object_key,
)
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
        self.holds = Holds()

    def ids(self) -> list[str]:
        return [entry.key.removeprefix(f"{OBJECTS}/") for entry in self._bucket.list(OBJECTS)]

    def draft(self, offline: bool = False) -> Draft:
        return _LocalDraft(self)

    def publish(self, object_id: str, manifest: Manifest) -> None:
        with self._replacing([object_id], _needs(manifest)):
            self._bucket.put(object_key(object_id), encode(manifest))

    def delete(self, *object_ids: str) -> None:
        with self._replacing(object_ids):
            super().delete(*object_ids)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.holds.hold():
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
            with self.holds.sweeping():
                return self._sweep(set(images_in_use))
        except (CorruptError, CaissonError) as error:
            # An unreadable manifest may be mended, and could need any chunk.
            log.error("not sweeping the store", extra={"error": str(error)})
            return True

    def _chunk(self, digest: bytes, size: int) -> memoryview:
        return chunks.checked(chunks.read_frame(self.root, digest), digest, size)

    def _stored_image(self, image_id: str) -> Entry | None:
        self.holds.add([image_id])
        return super()._stored_image(image_id)

    @contextmanager
    def _replacing(
        self, object_ids: Collection[str], needs: Collection[str] = ()
    ) -> Iterator[None]:
        """Whoever may have read the manifests before they change keeps what they named."""
        named = set(object_ids)
        for object_id in object_ids:
            with suppress(CorruptError, CaissonError):
                named |= _needs(self.manifest(object_id))
        with self.holds.hold() as own:
            self.holds.add([*named, *needs], own)
            try:
                yield
            finally:
                self.holds.add(named)

    def _sweep(self, needed: set[str]) -> bool:
        whole = True

        def removed(path: Path) -> bool:
            nonlocal whole
            # A write that has not finished is `.NAME.RANDOM`.
            name = path.name[1:].rpartition(".")[0] if path.name.startswith(".") else path.name
            gone = self.holds.unless_held(name, partial(path.unlink, missing_ok=True))
            whole &= gone
            return gone

        # Images come last, when it is known which of them snapshots need.
        paths = (self.root / OBJECTS).iterdir()
        for path in sorted(paths, key=lambda path: path.name.startswith(IMAGE_PREFIX)):
            unused_image = path.name.startswith(IMAGE_PREFIX) and path.name not in needed
            if path.name.startswith("."):
                removed(path)
            elif unused_image and removed(path):
                continue
            elif (stored := self._bucket.get(object_key(path.name))) is not None:
                needed |= _needs(decode(path.name, stored))
        for path in self.root.glob(f"{CHUNKS}/*/*"):
            if path.name not in needed:
                removed(path)
        return whole


def _needs(manifest: Manifest) -> set[str]:
    return {*manifest.blueprint.images.values(), *(digest.hex() for digest in chunks_of(manifest))}


class _LocalDraft(Draft):
    def __init__(self, objects: LocalObjects) -> None:
        super().__init__()
        self._objects = objects
        self._room = Room(objects.root, objects.keep_free)
        self._exits = ExitStack()
        self._hold = self._exits.enter_context(objects.holds.hold())

    def close(self) -> None:
        self._exits.close()

    def _put_chunk(self, data: bytes) -> tuple[bytes, int]:
        digest = hashlib.sha256(data).digest()
        self._objects.holds.add([digest.hex()], self._hold)
        return digest, chunks.write_chunk(self._objects.root, digest, data, self._room)

    def _publish(self, object_id: str, manifest: Manifest) -> None:
        self._objects.publish(object_id, manifest)
