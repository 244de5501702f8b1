"""Objects in a folder that one process has to itself. `gc/local.py` collects its garbage."""

import logging
import os
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import References
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import LAYOUT, Entry
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import CHUNKS, chunk_key
from caisson_vmm.store.gc.local import LocalCollector
from caisson_vmm.store.gc.marks import needs_of
from caisson_vmm.store.keys import Keys
from caisson_vmm.store.manifests import OBJECTS, object_key
from caisson_vmm.store.objects import Objects

log = logging.getLogger(__name__)


class LocalObjects(Objects):
    def __init__(self, folder: Path, keys: Keys, cache: ChunkCache, keep_free: int = 0) -> None:
        self.root = folder / LAYOUT
        for name in (OBJECTS, CHUNKS):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        bucket = FolderBucket(self.root)
        super().__init__(bucket, keys, cache, keep_free)
        self.gc = LocalCollector(bucket, cache.root)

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
        with self._replacing([object_id], needs_of(needs)):
            for name in needs.chunks:
                if name not in seen and name not in pinned:
                    self._ensure_chunk(name)
            self._bucket.put(object_key(object_id), stored)
        self.report_is_stale = True
        return self.clock()

    def delete(self, *object_ids: str) -> None:
        with self._replacing(object_ids):
            super().delete(*object_ids)

    def release(self, *pin_ids: str) -> None:
        self.delete(*pin_ids)

    def in_use(self) -> AbstractContextManager[object]:
        return self.gc.pin()

    @contextmanager
    def keeping(self) -> Iterator[Callable[[bytes], None]]:
        with self.gc.pin(narrow=True) as own:
            yield lambda name: self.gc.add([name.hex()], own)

    def touch(self, object_id: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.root / object_key(object_id))

    def last_used(self, prefix: str) -> dict[str, float]:
        times = {}
        for path in self.root.glob(f"{object_key(prefix)}*"):
            with suppress(FileNotFoundError):
                times[path.name] = path.stat().st_mtime
        return times

    def collect_garbage(self, images_in_use: Collection[str], even_if_early: bool = False) -> bool:
        self.report_is_stale = False
        try:
            complete = self.gc.run(images_in_use)
        except OSError as error:
            log.error("the store's garbage collection did not end", extra={"error": str(error)})
            return False
        self.cache.drop(n for n in self.cache.idle() if not self._bucket.exists(chunk_key(n)))
        return complete

    def _stored_chunk(self, name: bytes) -> bytes | None:
        self.gc.add([name.hex()])
        return super()._stored_chunk(name)

    def _put_chunk(self, name: bytes, stored: bytes, budget: DiskBudget) -> None:
        budget.spend(len(stored))
        super()._put_chunk(name, stored, budget)

    def _stored_image(self, object_id: str) -> Entry | None:
        self.gc.add([object_id])
        return super()._stored_image(object_id)

    @contextmanager
    def _replacing(
        self, object_ids: Collection[str], needs: Collection[str] = ()
    ) -> Iterator[None]:
        """Whoever may have read the manifests before they change keeps what they named."""
        named = set(object_ids)
        for object_id in object_ids:
            with suppress(CorruptError, CaissonError):
                named |= needs_of(self.references(object_id))
        with self.gc.pin() as own:
            self.gc.add([*named, *needs], own)
            try:
                yield
            finally:
                self.gc.add(named)
