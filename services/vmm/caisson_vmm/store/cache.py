"""A worker's plain copies of chunks, each checked before it was written here.

The pager reads them by name. They are not synced, so their folder must not outlive the host's boot.
"""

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

# So that what users delete leaves every worker too.
MAX_IDLE_SECONDS = 3600
MAX_OBJECTS = 256


class _Cached(NamedTuple):
    size: int
    used: float


class ChunkCache:
    def __init__(self, root: Path, max_bytes: int, wants_free: int = 0) -> None:
        """It shrinks while the disk has less than `wants_free` bytes left."""
        self.root = root
        self.wants_free = wants_free
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        # Of the chunks that are not held, and of objects: the least recently used first.
        self._idle: OrderedDict[bytes, _Cached] = OrderedDict()
        self._objects: OrderedDict[str, frozenset[bytes]] = OrderedDict()
        self._idle_bytes = 0
        self._sizes: dict[bytes, int] = {}
        self._holds: Counter[bytes] = Counter()
        root.mkdir(0o700, parents=True, exist_ok=True)
        found = {path: path.stat() for path in root.iterdir()}
        for path, status in sorted(found.items(), key=lambda item: item[1].st_mtime):
            if re.fullmatch("([0-9a-f]{2})+", path.name):
                self._record(bytes.fromhex(path.name), status.st_size, status.st_mtime)
            else:
                path.unlink()

    def __contains__(self, name: object) -> bool:
        return name in self._sizes

    @property
    def room(self) -> int:
        """The bytes that it could still take, if it evicted all that it may."""
        return shutil.disk_usage(self.root).free + self._idle_bytes

    def get(self, name: bytes, start: int = 0, size: int = -1) -> bytes | None:
        with self._lock:
            if name not in self._sizes:
                return None
            self._record(name, self._sizes[name], time.time())
        with suppress(FileNotFoundError), (self.root / name.hex()).open("rb") as file:
            file.seek(start)
            return file.read(size)
        return None

    def put(self, name: bytes, content: bytes, budget: DiskBudget) -> None:
        path = self.root / name.hex()
        if not path.exists():
            budget.spend(len(content))
            write_atomically(path, content, durable=False)
        with self._lock:
            if path.exists():
                self._record(name, len(content), time.time())

    def offer(self, name: bytes, content: bytes) -> None:
        """Keeps a chunk that the store has too, if there is space."""
        if self._idle_bytes + len(content) > self._max_bytes:
            self.trim()
        with suppress(OSError):
            self.put(name, content, DiskBudget(self.root, self.wants_free))

    def hold(self, names: Iterable[bytes]) -> None:
        """Keeps these, once they are here, whatever the bound."""
        with self._lock:
            for name in names:
                self._holds[name] += 1
                self._leave_idle(name)

    def release(self, names: Iterable[bytes]) -> None:
        with self._lock:
            for name in names:
                self._holds[name] -= 1
                if not self._holds[name]:
                    del self._holds[name]
                    if name in self._sizes:
                        self._record(name, self._sizes[name], time.time())

    def idle(self) -> list[bytes]:
        with self._lock:
            return list(self._idle)

    def drop(self, names: Iterable[bytes]) -> None:
        """But for those that are held."""
        for name in names:
            # One at a time, so that nobody waits for all of them.
            with self._lock:
                if self._leave_idle(name):
                    del self._sizes[name]
                    (self.root / name.hex()).unlink(missing_ok=True)

    def trim(self) -> None:
        shortage = self.wants_free - shutil.disk_usage(self.root).free
        with self._lock:
            excess = max(self._idle_bytes - self._max_bytes, shortage)
            oldest = time.time() - MAX_IDLE_SECONDS
            dropped = []
            for name, cached in self._idle.items():
                if excess <= 0 and cached.used >= oldest:
                    break
                dropped.append(name)
                excess -= cached.size
        self.drop(dropped)

    def note(self, object_id: str, names: Iterable[bytes]) -> None:
        with self._lock:
            self._objects[object_id] = frozenset(names)
            self._objects.move_to_end(object_id)
            if len(self._objects) > MAX_OBJECTS:
                self._objects.popitem(last=False)

    def forget(self, object_id: str) -> None:
        with self._lock:
            self._objects.pop(object_id, None)

    def complete_objects(self) -> list[str]:
        """Those of the noted objects that lack no chunk, the latest first."""
        with self._lock:
            cached = self._sizes.keys()
            return [name for name, needs in reversed(self._objects.items()) if needs <= cached]

    def _record(self, name: bytes, size: int, used: float) -> None:
        self._sizes[name] = size
        self._leave_idle(name)
        if name not in self._holds:
            self._idle[name] = _Cached(size, used)
            self._idle_bytes += size

    def _leave_idle(self, name: bytes) -> bool:
        if cached := self._idle.pop(name, None):
            self._idle_bytes -= cached.size
        return cached is not None
