"""Collects the garbage of a store in a folder: mark and sweep, in the one process that uses it.

Calls under way pin what they need, so that neither they nor a collection wait for the other. A
pinned name is an object's id, or a chunk's digest in hex.
"""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import CHUNKS
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.gc.marks import PIN_SECONDS, Marks, name_of, remove_orphan_hints
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, PIN_PREFIX

# VMs outlive a vmm that is away for long, and the next one must have time to rewrite their pins.
_START_SECONDS = 3600


class Pin:
    def __init__(self, narrow: bool) -> None:
        self.names: set[str] = set()
        # It takes only the names that are added to it alone.
        self.narrow = narrow


class LocalCollector:
    def __init__(self, bucket: FolderBucket, scratch: Path) -> None:
        self._bucket = bucket
        self._scratch = scratch
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._open: set[Pin] = set()
        # During a collection, every name that has been pinned since it began.
        self._spared: set[str] | None = None
        self._one_collection = threading.Lock()

    @contextmanager
    def pin(self, *, narrow: bool = False) -> Iterator[Pin]:
        pin = Pin(narrow)
        with self._lock:
            self._open.add(pin)
        try:
            yield pin
        finally:
            with self._lock:
                self._open.remove(pin)

    def add(self, names: Collection[str], pin: Pin | None = None) -> None:
        """To one pin, or to all that are open. Call it before looking whether a name is stored."""
        with self._lock:
            for each in [pin] if pin else (each for each in self._open if not each.narrow):
                each.names.update(names)
            if self._spared is not None:
                self._spared.update(names)

    def run(self, images_in_use: Collection[str]) -> bool:
        """False if some garbage was pinned."""
        with self._one_collection:
            with self._lock:
                self._spared = spared = {name for pin in self._open for name in pin.names}
            try:
                with DiskSet(self._scratch) as needed, DiskSet(self._scratch) as images:
                    needed.update(images_in_use)
                    return self._collect(needed, images, spared)
            finally:
                self._spared = None

    def _collect(self, needed: DiskSet, images: DiskSet, spared: set[str]) -> bool:
        bucket, now, complete = self._bucket, time.time(), True
        marks = Marks(bucket, needed, now)
        pins_expire = time.monotonic() - self._started >= _START_SECONDS

        def removed(key: str) -> bool:
            nonlocal complete
            name = name_of(key)
            # A write that has not finished is `.NAME.RANDOM`.
            name = name[1:].rpartition(".")[0] if name.startswith(".") else name
            with self._lock:
                if name in spared:
                    complete = False
                    return False
                bucket.delete(key)
                return True

        def all_but_images() -> Iterator[str]:
            for key, _, modified in bucket.list(OBJECTS, unfinished=True):
                name = key.removeprefix(f"{OBJECTS}/")
                expired = pins_expire and modified < now - PIN_SECONDS
                if name.startswith("."):
                    removed(key)
                elif name.startswith(IMAGE_PREFIX):
                    images.update([key])
                elif not (name.startswith(PIN_PREFIX) and expired and removed(key)):
                    yield name

        def stays(key: str) -> bool:
            image = bucket.stat(key)
            return bool(image and marks.keeps_image(key, image.modified)) or not removed(key)

        marks.mark(all_but_images(), bucket.get, threads=1)
        # Images come last, when it is known which of them snapshots need.
        marks.mark(map(name_of, filter(stays, images)), bucket.get, threads=1)
        for chunk in bucket.list(CHUNKS, unfinished=True):
            if not marks.keeps_chunk(chunk) and not removed(chunk.key):
                marks.count_plain(chunk.key, chunk.size)
        remove_orphan_hints(bucket)
        marks.publish()
        return complete
