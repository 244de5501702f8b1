"""Objects in a bucket that workers share. `gc/shared.py` says what a writer owes its collector.

Manifests are always read from the bucket, which alone says what exists.
"""

import logging
from collections.abc import Collection, Container
from contextlib import AbstractContextManager, nullcontext

from caisson_lib.base.errors import CaissonError
from caisson_lib.cluster.lease import uptime
from caisson_proto.vmm.v1.storage_pb2 import References
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.gc.shared import PERIOD_SHARE, WRITER_SHARE, Clock, SharedCollector
from caisson_vmm.store.gc.trash import fetch
from caisson_vmm.store.keys import Keys
from caisson_vmm.store.manifests import OBJECTS, object_key, references
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.parallel import in_parallel

log = logging.getLogger(__name__)

# Empty keys, whose dates say when objects were last touched.
_USED = "used"


class SharedObjects(Objects):
    def __init__(
        self,
        bucket: Bucket,
        keys: Keys,
        cache: ChunkCache,
        grace: float,
        keep_free: int = 0,
        clock: Clock = uptime,
    ) -> None:
        super().__init__(bucket, keys, cache, keep_free, clock)
        # More often than a collection is due, so that one just missed is not a whole period late.
        self.gc_seconds = grace * PERIOD_SHARE / 4
        self._collector = SharedCollector(bucket, cache.root, grace, clock)
        self._publish_timeout = grace * WRITER_SHARE

    def delete(self, *object_ids: str) -> None:
        super().delete(*object_ids)
        self._bucket.delete_all([f"{_USED}/{name}" for name in object_ids if not name.isalnum()])

    def release(self, *pin_ids: str) -> None:
        self._collector.release([*map(object_key, pin_ids)])

    def put_manifest(
        self,
        object_id: str,
        stored: bytes,
        needs: References,
        *,
        seen: Container[bytes] = (),
        since: float | None = None,
        pinned: Container[bytes] = (),
    ) -> float:
        since = self.clock() if since is None else since
        names = [name for name in needs.chunks if name not in pinned]
        self._ensure_stored([name for name in names if name not in seen], needs.images)
        if self.clock() - since > self._publish_timeout:
            since = self.clock()
            self._ensure_stored(names, needs.images)
        self._bucket.put(object_key(object_id), stored)
        if self.clock() - since > self._publish_timeout:
            # What is there once the manifest is there stays, however long this takes.
            try:
                self._ensure_stored(names, needs.images)
            except CorruptError:
                self.delete(object_id)
                raise
        return since

    def in_use(self) -> AbstractContextManager[None]:
        """The trash keeps a chunk for a grace period after its last object is deleted."""
        return nullcontext()

    def touch(self, object_id: str) -> None:
        self._bucket.put(f"{_USED}/{object_id}", b"")

    def last_used(self, prefix: str) -> dict[str, float]:
        touched, written = self._dates(_USED, prefix), self._dates(OBJECTS, prefix)
        self._bucket.delete_all([f"{_USED}/{name}" for name in touched.keys() - written.keys()])
        return {name: max(date, touched.get(name, 0)) for name, date in written.items()}

    def collect_garbage(self, images_in_use: Collection[str], even_if_early: bool = False) -> bool:
        try:
            self._collector.run(images_in_use, even_if_early)
        except (CaissonError, OSError) as error:
            level = logging.ERROR if isinstance(error, OSError) else logging.WARNING
            log.log(
                level, "the store's garbage collection did not end", extra={"error": str(error)}
            )
        return True

    def _get(self, key: str) -> bytes | None:
        return fetch(self._bucket, key)

    def _ensure_stored(self, names: Collection[bytes], images: Collection[str]) -> None:
        """Ensures that each is in its place, and not in the trash."""

        def ensure_image(object_id: str) -> None:
            if not self.exists(object_id):
                stored = self._get(object_key(object_id))
                self.put_manifest(object_id, stored or b"", references(object_id, stored))

        in_parallel(self._ensure_chunk, names)
        in_parallel(ensure_image, images)

    def _dates(self, folder: str, prefix: str) -> dict[str, float]:
        found = (e for e in self._bucket.list(folder) if e.key.startswith(f"{folder}/{prefix}"))
        return {entry.key.removeprefix(f"{folder}/"): entry.modified for entry in found}
