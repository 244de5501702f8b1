"""Objects in a bucket that workers share. `gc/shared.py` says what a writer owes its collector.

Manifests are always read from the bucket, which alone says what exists. Chunks are cached.
"""

import hashlib
import logging
from collections.abc import Collection, Container
from contextlib import AbstractContextManager, nullcontext, suppress

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.lease import uptime
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import checked, chunk_key, missing, pack
from caisson_vmm.store.gc.shared import PERIOD_SHARE, WRITER_SHARE, Clock, SharedCollector
from caisson_vmm.store.gc.trash import fetch
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, chunks_of, decode, encode, object_key
from caisson_vmm.store.objects import Objects, ObjectWriter
from caisson_vmm.store.parallel import in_parallel

log = logging.getLogger(__name__)

# Empty keys, whose dates say when objects were last touched.
_USED = "used"
_READERS = 8


class SharedObjects(Objects):
    def __init__(
        self,
        bucket: Bucket,
        cache: ChunkCache,
        grace: float,
        keep_free: int = 0,
        clock: Clock = uptime,
    ) -> None:
        super().__init__(bucket, keep_free, _READERS)
        self.cache = cache
        self.clock = clock
        # More often than a collection is due, so that one just missed is not a whole period late.
        self.gc_seconds = grace * PERIOD_SHARE / 4
        self._collector = SharedCollector(bucket, grace, clock)
        self._publish_timeout = grace * WRITER_SHARE

    def manifest(self, object_id: str) -> Manifest:
        if object_id.startswith(IMAGE_PREFIX):
            return decode(object_id, fetch(self._bucket, object_key(object_id)))
        manifest = super().manifest(object_id)
        self._note(object_id, manifest)
        return manifest

    def delete(self, *object_ids: str) -> None:
        self._bucket.delete_all(
            [f"{top}/{name}" for name in object_ids for top in (OBJECTS, _USED)]
        )
        for name in object_ids:
            self.cache.forget(name)

    def cached(self) -> list[str]:
        return self.cache.complete_objects()

    def trim_cache(self) -> None:
        self.cache.trim()

    def writer(self, defer_upload: bool = False) -> ObjectWriter:
        return _SharedWriter(self, defer_upload)

    def send(self, digest: bytes, frame: bytes) -> None:
        """Ensures that the bucket has a chunk under its own key, and that it is intact."""
        if self._bucket.get(chunk_key(digest)) != frame:
            self._bucket.put(chunk_key(digest), frame)

    def send_cached(self, digest: bytes, size: int) -> None:
        self.send(digest, bytes(self._read(digest, size)[0]))

    def publish(self, object_id: str, manifest: Manifest) -> None:
        self.publish_sent(object_id, manifest, (), self.clock())

    def publish_sent(
        self, object_id: str, manifest: Manifest, sent: Container[bytes], since: float
    ) -> None:
        """`sent` are chunks that `send` has stored, none of them before `since`."""
        self._ensure_stored(manifest, sent)
        if self.clock() - since > self._publish_timeout:
            since = self.clock()
            self._ensure_stored(manifest)
        self._bucket.put(object_key(object_id), encode(manifest))
        if self.clock() - since > self._publish_timeout:
            # What is there once the manifest is there stays, however long this takes.
            try:
                self._ensure_stored(manifest)
            except CorruptError:
                self.delete(object_id)
                raise
        self._note(object_id, manifest)

    def in_use(self) -> AbstractContextManager[None]:
        """The trash keeps a chunk for a grace period after its last object is deleted."""
        return nullcontext()

    def touch(self, object_id: str) -> None:
        self._bucket.put(f"{_USED}/{object_id}", b"")

    def last_used(self, prefix: str) -> dict[str, float]:
        touched, written = self._dates(_USED, prefix), self._dates(OBJECTS, prefix)
        self._bucket.delete_all([f"{_USED}/{name}" for name in touched.keys() - written.keys()])
        return {name: max(date, touched.get(name, 0)) for name, date in written.items()}

    def collect_garbage(self, images_in_use: Collection[str]) -> bool:
        try:
            self._collector.run_if_due(images_in_use)
        except (CorruptError, CaissonError) as error:
            away = isinstance(error, CaissonError) and error.reason == Reason.STORE_UNAVAILABLE
            level = logging.WARNING if away else logging.ERROR
            log.log(level, "not collecting the store's garbage", extra={"error": str(error)})
        return True

    def _chunk(self, digest: bytes, size: int) -> memoryview:
        return self._read(digest, size)[1]

    def _read(self, digest: bytes, size: int) -> tuple[bytes | memoryview, memoryview]:
        """A chunk's frame and its checked content."""
        with suppress(CorruptError, OSError):
            cached = self.cache.frame(digest)
            return cached, checked(cached, digest, size)
        if (frame := fetch(self._bucket, chunk_key(digest))) is None:
            raise missing(digest)
        content = checked(frame, digest, size)
        self.cache.offer(digest, frame)
        return frame, content

    def _ensure_stored(self, manifest: Manifest, sent: Container[bytes] = ()) -> None:
        """Ensures that all that a manifest names is under its own key."""
        sizes = chunks_of(manifest)

        def ensure_chunk(digest: bytes) -> None:
            if not self._bucket.exists(key := chunk_key(digest)):
                self._bucket.put(key, bytes(self._read(digest, sizes[digest])[0]))

        def ensure_image(image_id: str) -> None:
            if not self.exists(image_id):
                self.publish(image_id, self.manifest(image_id))

        in_parallel(ensure_chunk, [digest for digest in sizes if digest not in sent])
        in_parallel(ensure_image, set(manifest.spec.images.values()))

    def _note(self, object_id: str, manifest: Manifest) -> None:
        # Only the scheduler's ids are of use to it.
        if object_id.isalnum():
            self.cache.note(object_id, chunks_of(manifest))

    def _dates(self, folder: str, prefix: str) -> dict[str, float]:
        dates = {e.key.removeprefix(f"{folder}/"): e.modified for e in self._bucket.list(folder)}
        return {name: date for name, date in dates.items() if name.startswith(prefix)}


class _SharedWriter(ObjectWriter):
    def __init__(self, objects: SharedObjects, defer_upload: bool) -> None:
        super().__init__()
        self._objects = objects
        self._defer_upload = defer_upload
        self._budget = DiskBudget(objects.cache.root, objects.keep_free)
        self._began = objects.clock()
        self._sent: set[bytes] = set()
        self._pinned: list[bytes] = []

    def close(self) -> None:
        pinned, self._pinned = self._pinned, []
        self._objects.cache.unpin(pinned)

    def _put_chunk(self, data: bytes) -> tuple[bytes, int]:
        digest, frame = hashlib.sha256(data).digest(), pack(data)
        if self._defer_upload:
            self._pinned.append(digest)
            self._objects.cache.pin(digest, frame, self._budget)
        elif digest not in self._sent:
            self._objects.send(digest, frame)
            self._sent.add(digest)
            self._objects.cache.offer(digest, frame)
        return digest, len(frame)

    def _publish(self, object_id: str, manifest: Manifest) -> None:
        unsent = {d: size for d, size in chunks_of(manifest).items() if d not in self._sent}
        in_parallel(lambda digest: self._objects.send_cached(digest, unsent[digest]), unsent)
        self._sent.update(unsent)
        self._objects.publish_sent(object_id, manifest, self._sent, self._began)
