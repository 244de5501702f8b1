"""Collects the garbage of a bucket with no lock, while other workers write to it and do the same.

What no manifest needs is moved to the trash. Any later collection restores it if a manifest needs
it, and one that begins a whole grace period later deletes the trash entry. Nothing needed is lost,
because:

- a writer publishes within half a grace period of seeing each thing it names under its own key;
- a collection deletes a key within a quarter of a grace period of copying it to the trash.

So whoever counted on that key has published before the later collection lists the manifests.
That an older manifest names a key is no substitute for seeing it: a collection misses both of them
if the new one is written, and the old one deleted, while it marks.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.cluster.lease import uptime
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.chunks import CHUNKS
from caisson_vmm.store.disk_set import DiskSet, batches
from caisson_vmm.store.gc.marks import PIN_SECONDS, Marks, name_of, object_ids, remove_orphan_hints
from caisson_vmm.store.gc.trash import TrashEntry, fetch, list_trash
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, PIN_PREFIX, object_key
from caisson_vmm.store.parallel import in_parallel

Clock = Callable[[], float]

# Shares of the grace period.
WRITER_SHARE = 1 / 2
_TRASH_SHARE = 1 / 4
PERIOD_SHARE = 1 / 4

_CLOCK = "sweeps/clock"
_LATEST = "sweeps/latest"
_IMAGES = object_key(IMAGE_PREFIX)
_PINS = object_key(PIN_PREFIX)
_BATCH = 256


@dataclass
class SharedCollector:
    bucket: Bucket
    scratch: Path
    grace: float
    clock: Clock = uptime

    def run(self, images_in_use: Collection[str], even_if_early: bool = False) -> None:
        """Does nothing if any worker has begun a collection lately."""
        asked = self.clock()
        self.bucket.put(_CLOCK, b"")
        now, latest = self.bucket.stat(_CLOCK), self.bucket.stat(_LATEST)
        early = now and latest and 0 <= now.modified - latest.modified < self.grace * PERIOD_SHARE
        if not now or (early and not even_if_early):
            return
        self.bucket.put(_LATEST, b"")
        with DiskSet(self.scratch) as needed:
            marks = Marks(self.bucket, needed, now.modified)
            self._mark(marks)
            for folder in (CHUNKS, OBJECTS):
                self._empty_trash(folder, marks, now.modified - self.grace)
            needed.update(images_in_use)
            for keys in batches(self._garbage(marks, now.modified), _BATCH):
                # The store's clock counts whole seconds, and this must not be behind it.
                self._move_to_trash(keys, math.ceil(now.modified + 1 + self.clock() - asked))
            remove_orphan_hints(self.bucket)
            marks.publish()

    def release(self, keys: Sequence[str]) -> None:
        """Moves pins to the trash, where they keep their chunks for one more grace period."""
        self.bucket.put(_CLOCK, b"")
        if now := self.bucket.stat(_CLOCK):
            self._move_to_trash(keys, math.ceil(now.modified + 1))

    def _mark(self, marks: Marks) -> None:
        """An image or a pin in the trash keeps its chunks."""

        def get(key: str) -> bytes | None:
            may_move = key.startswith((_IMAGES, _PINS))
            return fetch(self.bucket, key) if may_move else self.bucket.get(key)

        with DiskSet(self.scratch) as ids:
            # The trash is listed before and after, so an image that moves either way is seen.
            ids.update(name_of(item.original) for item, _ in list_trash(self.bucket, OBJECTS))
            ids.update(object_ids(self.bucket))
            ids.update(name_of(item.original) for item, _ in list_trash(self.bucket, OBJECTS))
            marks.mark(ids, get)

    def _garbage(self, marks: Marks, now: float) -> Iterator[str]:
        """What is newer than a grace period is mostly of writes under way, and is left alone."""
        for key, _, modified in self.bucket.list(OBJECTS):
            expired = key.startswith(_PINS) and modified < now - PIN_SECONDS
            old_image = key.startswith(_IMAGES) and modified < now - self.grace
            if expired or (old_image and not marks.keeps_image(key, modified)):
                yield key
        for chunk in self.bucket.list(CHUNKS):
            if not marks.keeps_chunk(chunk):
                marks.count_plain(chunk.key, chunk.size)
                if chunk.modified < now - self.grace:
                    yield chunk.key

    def _empty_trash(self, folder: str, marks: Marks, before: float) -> None:
        for batch in batches(list_trash(self.bucket, folder), _BATCH):
            in_parallel(self._restore, [i for i, _ in batch if name_of(i.original) in marks.needed])
            gone = []
            for item, size in batch:
                # An entry is dated later than the chunk was, by up to a collection's length.
                if item.made < before and not marks.holds(item.original, item.made - self.grace):
                    gone.append(item.key)
                else:
                    marks.count_plain(item.original, size)
            self.bucket.delete_all(gone)

    def _restore(self, item: TrashEntry) -> None:
        if not self.bucket.exists(item.original):
            self.bucket.copy(item.key, item.original)

    def _move_to_trash(self, keys: Sequence[str], now: int) -> None:
        began = self.clock()
        copied = in_parallel(lambda key: self.bucket.copy(key, TrashEntry.new(key, now).key), keys)
        if self.clock() - began < self.grace * _TRASH_SHARE:
            self.bucket.delete_all([key for key, done in zip(keys, copied, strict=True) if done])
