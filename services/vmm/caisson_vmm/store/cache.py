"""A worker's copies of a bucket's chunks. Any may be lost or damaged, so readers check them."""

import re
import shutil
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caisson_lib.base.files import write_atomically
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.chunks import CHUNKS, chunk_key, read_frame

# So that what users delete leaves every worker too.
MAX_IDLE_SECONDS = 24 * 3600
MAX_OBJECTS = 256


class _Cached(NamedTuple):
    size: int
    used: float


class ChunkCache:
    def __init__(self, root: Path, max_bytes: int, wants_free: int = 0) -> None:
        """It shrinks while the disk has less than `wants_free` bytes left."""
        self.root = root
        self._max_bytes = max_bytes
        self._wants_free = wants_free
        self._lock = threading.Lock()
        # Both have the least recently used first.
        self._cached: OrderedDict[bytes, _Cached] = OrderedDict()
        self._objects: OrderedDict[str, frozenset[bytes]] = OrderedDict()
        self._pins: Counter[bytes] = Counter()
        self._bytes = 0
        (root / CHUNKS).mkdir(parents=True, exist_ok=True)
        found = {path: path.stat() for path in root.glob(f"{CHUNKS}/*/*")}
        for path, status in sorted(found.items(), key=lambda item: item[1].st_mtime):
            if re.fullmatch("[0-9a-f]{64}", path.name):
                self._record(bytes.fromhex(path.name), _Cached(status.st_size, status.st_mtime))
            else:
                path.unlink()
        self.trim()

    def frame(self, digest: bytes) -> memoryview:
        """Unchecked, and valid until this thread's next call. Raises CorruptError for a miss."""
        with self._lock:
            if not (cached := self._cached.get(digest)):
                raise CorruptError(f"chunk {digest.hex()} is not cached")
            self._record(digest, _Cached(cached.size, time.time()))
        return read_frame(self.root, digest)

    def offer(self, digest: bytes, frame: bytes) -> None:
        """Keeps a chunk that the bucket has too, if there is space."""
        with suppress(OSError):
            budget = DiskBudget(self.root, self._wants_free)
            try:
                self.pin(digest, frame, budget)
            finally:
                self.unpin([digest])

    def pin(self, digest: bytes, frame: bytes, budget: DiskBudget) -> None:
        """Keeps a chunk whatever the bound. Call `unpin` once for each call, even a failed one."""
        with self._lock:
            self._pins[digest] += 1
        budget.spend(len(frame))
        path = self.root / chunk_key(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, frame, durable=False)
        with self._lock:
            self._record(digest, _Cached(len(frame), time.time()))

    def unpin(self, digests: Iterable[bytes]) -> None:
        with self._lock:
            for digest in digests:
                self._pins[digest] -= 1
                if not self._pins[digest]:
                    del self._pins[digest]
        self.trim()

    def trim(self) -> None:
        shortage = self._wants_free - shutil.disk_usage(self.root).free
        with self._lock:
            excess = max(self._bytes - self._max_bytes, shortage)
            oldest = time.time() - MAX_IDLE_SECONDS
            dropped = []
            for digest, cached in self._cached.items():
                if excess <= 0 and cached.used >= oldest:
                    break
                if digest not in self._pins:
                    dropped.append(digest)
                    excess -= cached.size
        for digest in dropped:
            # One at a time, so that nobody waits for all of them.
            with self._lock:
                if digest in self._cached and digest not in self._pins:
                    self._bytes -= self._cached.pop(digest).size
                    (self.root / chunk_key(digest)).unlink(missing_ok=True)

    def note(self, object_id: str, digests: Iterable[bytes]) -> None:
        with self._lock:
            self._objects[object_id] = frozenset(digests)
            self._objects.move_to_end(object_id)
            if len(self._objects) > MAX_OBJECTS:
                self._objects.popitem(last=False)

    def forget(self, object_id: str) -> None:
        with self._lock:
            self._objects.pop(object_id, None)

    def complete_objects(self) -> list[str]:
        """Those of the noted objects that lack no chunk, the latest first."""
        with self._lock:
            cached = self._cached.keys()
            return [name for name, needs in reversed(self._objects.items()) if needs <= cached]

    def _record(self, digest: bytes, cached: _Cached) -> None:
        self._bytes += cached.size - self._cached.pop(digest, _Cached(0, 0)).size
        self._cached[digest] = cached
