"""Removes a bucket's garbage while other workers write to it, and sweep it, with no lock.

What no manifest needs becomes a fossil. A later sweep, which begins a whole grace after that, puts
the fossil back if a manifest needs it by then, and removes it. Nothing needed is lost, because:

- a writer publishes within half a grace of seeing each thing that it names under its own key;
- a sweep removes a key within a quarter of a grace of making its fossil.

So whoever counted on that key has published before the later sweep lists the manifests.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from caisson_lib.cluster.lease import uptime
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.chunks import CHUNKS, chunk_key
from caisson_vmm.store.gc.trash import Fossil, fetch, fossils_in
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, chunks_of, decode, object_key
from caisson_vmm.store.parallel import in_parallel

T = TypeVar("T")
Clock = Callable[[], float]

# Shares of the grace.
WRITER_SHARE = 1 / 2
_BURIAL_SHARE = 1 / 4
PERIOD_SHARE = 1 / 4

_CLOCK = "sweeps/clock"
_LATEST = "sweeps/latest"
_IMAGES = object_key(IMAGE_PREFIX)
_BATCH = 256


def unneeded(entries: Iterable[Entry], needed: Container[str], before: float) -> list[str]:
    """Newer ones are mostly of writes under way, and are left alone."""
    return [each.key for each in entries if each.key not in needed and each.modified < before]


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


@dataclass
class Sweeper:
    bucket: Bucket
    grace: float
    clock: Clock = uptime

    def run_if_due(self, images_in_use: Collection[str]) -> None:
        """Does nothing if any worker has begun a sweep lately.

        A manifest that cannot be read could need anything, so its error ends the sweep at once.
        """
        asked = self.clock()
        self.bucket.put(_CLOCK, b"")
        now, latest = self.bucket.stat(_CLOCK), self.bucket.stat(_LATEST)
        if not now or (latest and 0 <= now.modified - latest.modified < self.grace * PERIOD_SHARE):
            return
        self.bucket.put(_LATEST, b"")
        before = now.modified - self.grace
        objects, needed = self._survey()
        for folder in (CHUNKS, OBJECTS):
            ripe = [fossil for fossil in fossils_in(self.bucket, folder) if fossil.made < before]
            self._settle(ripe, needed)
        needed.update(map(object_key, images_in_use))
        images = (entry for entry in objects if entry.key.startswith(_IMAGES))
        for entries in (images, self.bucket.list(CHUNKS)):
            for keys in _batches(unneeded(entries, needed, before)):
                # The store's clock counts whole seconds, and this must not be behind it.
                self._bury(keys, math.ceil(now.modified + 1 + self.clock() - asked))

    def _survey(self) -> tuple[list[Entry], set[str]]:
        """The manifests, and the keys that they need. An image's fossil keeps its chunks too."""
        # Fossils are listed before and after, so an image that moves either way is seen.
        fossils = fossils_in(self.bucket, OBJECTS)
        objects = list(self.bucket.list(OBJECTS))
        fossils += fossils_in(self.bucket, OBJECTS)
        keys = {entry.key for entry in objects} | {fossil.of for fossil in fossils}
        needed: set[str] = set()
        for batch in _batches(sorted(keys)):
            needed.update(*in_parallel(self._needs, batch))
        return objects, needed

    def _needs(self, key: str) -> list[str]:
        stored = fetch(self.bucket, key) if key.startswith(_IMAGES) else self.bucket.get(key)
        if stored is None:
            return []
        manifest = decode(key.removeprefix(f"{OBJECTS}/"), stored)
        return [
            *map(object_key, manifest.blueprint.images.values()),
            *map(chunk_key, chunks_of(manifest)),
        ]

    def _settle(self, fossils: Sequence[Fossil], needed: Container[str]) -> None:
        for batch in _batches(fossils):
            wanted = [fossil for fossil in batch if fossil.of in needed]
            in_parallel(self._put_back, wanted)
            self.bucket.delete_all([fossil.key for fossil in batch])

    def _put_back(self, fossil: Fossil) -> None:
        if not self.bucket.exists(fossil.of):
            self.bucket.copy(fossil.key, fossil.of)

    def _bury(self, keys: Sequence[str], now: int) -> None:
        began = self.clock()
        copied = in_parallel(lambda key: self.bucket.copy(key, Fossil.new(key, now).key), keys)
        if self.clock() - began < self.grace * _BURIAL_SHARE:
            self.bucket.delete_all([key for key, done in zip(keys, copied, strict=True) if done])
