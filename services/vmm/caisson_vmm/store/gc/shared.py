"""Collects the garbage of a bucket with no lock, while other workers write to it and do the same.

What no manifest needs is moved to the trash. A later collection, which begins a whole grace period
after that, restores it if a manifest needs it by then, and deletes the trash entry. Nothing needed
is lost, because:

- a writer publishes within half a grace period of seeing each thing it names under its own key;
- a collection deletes a key within a quarter of a grace period of copying it to the trash.

So whoever counted on that key has published before the later collection lists the manifests.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from caisson_lib.cluster.lease import uptime
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.chunks import CHUNKS, chunk_key
from caisson_vmm.store.gc.trash import TrashEntry, fetch, list_trash
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, PIN_PREFIX, object_key, references
from caisson_vmm.store.parallel import in_parallel

T = TypeVar("T")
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


def unneeded(entries: Iterable[Entry], needed: Container[str], before: float) -> list[str]:
    """Newer ones are mostly of writes under way, and are left alone."""
    return [each.key for each in entries if each.key not in needed and each.modified < before]


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


@dataclass
class SharedCollector:
    bucket: Bucket
    grace: float
    clock: Clock = uptime

    def run_if_due(self, images_in_use: Collection[str]) -> None:
        """Does nothing if any worker has begun a collection lately.

        A manifest that cannot be read could need anything, so its error ends the collection.
        """
        asked = self.clock()
        self.bucket.put(_CLOCK, b"")
        now, latest = self.bucket.stat(_CLOCK), self.bucket.stat(_LATEST)
        if not now or (latest and 0 <= now.modified - latest.modified < self.grace * PERIOD_SHARE):
            return
        self.bucket.put(_LATEST, b"")
        before = now.modified - self.grace
        objects, needed = self._mark()
        for folder in (CHUNKS, OBJECTS):
            expired = [item for item in list_trash(self.bucket, folder) if item.made < before]
            self._empty_trash(expired, needed)
        needed.update(map(object_key, images_in_use))
        images = (entry for entry in objects if entry.key.startswith(_IMAGES))
        for entries in (images, self.bucket.list(CHUNKS)):
            for keys in _batches(unneeded(entries, needed, before)):
                # The store's clock counts whole seconds, and this must not be behind it.
                self._move_to_trash(keys, math.ceil(now.modified + 1 + self.clock() - asked))

    def release(self, keys: Sequence[str]) -> None:
        """Moves pins to the trash, where they keep their chunks for one more grace period."""
        self.bucket.put(_CLOCK, b"")
        if now := self.bucket.stat(_CLOCK):
            self._move_to_trash(keys, math.ceil(now.modified + 1))

    def _mark(self) -> tuple[list[Entry], set[str]]:
        """The manifests, and the keys that they need. An image in the trash keeps its chunks."""
        # The trash is listed before and after, so an image that moves either way is seen.
        trash = list_trash(self.bucket, OBJECTS)
        objects = list(self.bucket.list(OBJECTS))
        trash += list_trash(self.bucket, OBJECTS)
        keys = {entry.key for entry in objects} | {item.original for item in trash}
        needed: set[str] = set()
        for batch in _batches(sorted(keys)):
            needed.update(*in_parallel(self._needs, batch))
        return objects, needed

    def _needs(self, key: str) -> list[str]:
        stored = (
            fetch(self.bucket, key) if key.startswith((_IMAGES, _PINS)) else self.bucket.get(key)
        )
        if stored is None:
            return []
        needs = references(key.removeprefix(f"{OBJECTS}/"), stored)
        return [*map(object_key, needs.images), *map(chunk_key, needs.chunks)]

    def _empty_trash(self, trash: Sequence[TrashEntry], needed: Container[str]) -> None:
        for batch in _batches(trash):
            wanted = [item for item in batch if item.original in needed]
            in_parallel(self._restore, wanted)
            self.bucket.delete_all([item.key for item in batch])

    def _restore(self, item: TrashEntry) -> None:
        if not self.bucket.exists(item.original):
            self.bucket.copy(item.key, item.original)

    def _move_to_trash(self, keys: Sequence[str], now: int) -> None:
        began = self.clock()
        copied = in_parallel(lambda key: self.bucket.copy(key, TrashEntry.new(key, now).key), keys)
        if self.clock() - began < self.grace * _TRASH_SHARE:
            self.bucket.delete_all([key for key, done in zip(keys, copied, strict=True) if done])
