"""Collects the garbage of a store in a folder: mark and sweep, in the one process that uses it.

Calls under way pin what they need, so that neither they nor a collection wait for the other. A
pinned name is an object's id, or a chunk's digest in hex.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import References
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import CHUNKS
from caisson_vmm.store.manifests import IMAGE_PREFIX, OBJECTS, object_key, references


def needs_of(needs: References) -> set[str]:
    return {*needs.images, *(name.hex() for name in needs.chunks)}


class Pin:
    def __init__(self) -> None:
        self.names: set[str] = set()


class LocalCollector:
    def __init__(self, bucket: FolderBucket) -> None:
        self._bucket = bucket
        self._lock = threading.Lock()
        self._open: set[Pin] = set()
        # During a collection, every name that has been pinned since it began.
        self._spared: set[str] | None = None
        self._one_collection = threading.Lock()

    @contextmanager
    def pin(self) -> Iterator[Pin]:
        pin = Pin()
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
            for each in [pin] if pin else self._open:
                each.names.update(names)
            if self._spared is not None:
                self._spared.update(names)

    def run(self, images_in_use: Collection[str]) -> bool:
        """False if some garbage was pinned."""
        with self._one_collection:
            with self._lock:
                self._spared = spared = {name for pin in self._open for name in pin.names}
            try:
                return self._collect(set(images_in_use), spared)
            finally:
                self._spared = None

    def _collect(self, needed: set[str], spared: set[str]) -> bool:
        complete = True

        def removed(path: Path) -> bool:
            nonlocal complete
            # A write that has not finished is `.NAME.RANDOM`.
            name = path.name[1:].rpartition(".")[0] if path.name.startswith(".") else path.name
            with self._lock:
                if name in spared:
                    complete = False
                    return False
                path.unlink(missing_ok=True)
                return True

        # Images come last, when it is known which of them snapshots need.
        paths = (self._bucket.root / OBJECTS).iterdir()
        for path in sorted(paths, key=lambda path: path.name.startswith(IMAGE_PREFIX)):
            unused_image = path.name.startswith(IMAGE_PREFIX) and path.name not in needed
            if path.name.startswith("."):
                removed(path)
            elif unused_image and removed(path):
                continue
            elif (stored := self._bucket.get(object_key(path.name))) is not None:
                needed |= needs_of(references(path.name, stored))
        for path in self._bucket.root.glob(f"{CHUNKS}/*/*"):
            if path.name not in needed:
                removed(path)
        return complete
