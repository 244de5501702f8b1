"""Named objects, each a manifest of files. Every method blocks, and is safe in any thread.

    v1/objects/ID            SHA-256 of a Manifest, then the Manifest
    v1/chunks/XX/SHA256      one window's pages

An object exists once its manifest does, and that is written after its chunks are durable. Readers
and writers share a lock that the sweep takes alone, so no chunk vanishes under them.
"""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from caisson_lib.errors import CaissonError, Reason
from caisson_lib.files import write_atomically
from caisson_proto.vmm.v1.storage_pb2 import Blueprint, Layer, Manifest, Window
from caisson_vmm.sparse import Room, clone, make_empty
from caisson_vmm.store.chunks import Chunks, CorruptError
from caisson_vmm.store.delta import Delta, write_pages
from caisson_vmm.store.pages import PAGE, bits_of, to_window

log = logging.getLogger(__name__)
T = TypeVar("T")
U = TypeVar("U")

FORMAT_VERSION = 1
IMAGE_PREFIX = "image-"
_DIGEST_BYTES = 32
# More than most hosts can spare in cores, because much of a writer's time is fsync.
_WRITERS = 8
# Writes to one file take turns, so more readers than cores only contend.
_READERS = min(len(os.sched_getaffinity(0)), 4)


def _in_parallel(work: Callable[[T], U], items: Iterable[T], threads: int) -> list[U]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


class Objects:
    def __init__(self, folder: Path, keep_free: int = 0) -> None:
        """Storing or unpacking fails with ENOSPC rather than leave less than `keep_free` bytes."""
        self.keep_free = keep_free
        self._root = folder / f"v{FORMAT_VERSION}"
        self._objects = self._root / "objects"
        self._objects.mkdir(parents=True, exist_ok=True)
        (self._root / "chunks").mkdir(exist_ok=True)
        self._chunks = Chunks(self._root / "chunks")

    def exists(self, object_id: str) -> bool:
        return (self._objects / object_id).exists()

    def manifest(self, object_id: str) -> Manifest:
        try:
            stored = (self._objects / object_id).read_bytes()
        except FileNotFoundError:
            raise CorruptError(f"object {object_id} is missing") from None
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() != stored[:_DIGEST_BYTES]:
            raise CorruptError(f"the manifest of {object_id} fails its checksum")
        manifest = Manifest.FromString(stored[_DIGEST_BYTES:])
        if manifest.format_version > FORMAT_VERSION:
            raise CaissonError(
                Reason.SNAPSHOT_INCOMPATIBLE,
                f"{object_id} has format {manifest.format_version}, and this worker reads up to "
                f"{FORMAT_VERSION}. Upgrade Caisson.",
            )
        return manifest

    def put(
        self, object_id: str, files: Mapping[str, Delta], blueprint: Blueprint | None = None
    ) -> Manifest:
        """Stores an object durably, in place of any that has its id."""
        manifest, room = Manifest(blueprint=blueprint), Room(self._root, self.keep_free)

        def put_window(item: tuple[str, int]) -> tuple[str, Window, int] | None:
            name, index = item
            bits, joined = files[name].read(index)
            if not bits:
                return None
            digest, size = self._chunks.put(joined, room)
            return name, to_window(index, bits, digest), size

        for name, delta in files.items():
            manifest.files[name].size = delta.size
        windows = [(name, index) for name, delta in files.items() for index in delta.windows()]
        with self.in_use():
            sizes = {}
            for name, window, size in filter(None, _in_parallel(put_window, windows, _WRITERS)):
                manifest.files[name].windows.append(window)
                sizes[window.digest] = size
            manifest.stored_bytes = sum(sizes.values())
            self.publish(object_id, manifest)
        return manifest

    def publish(self, object_id: str, manifest: Manifest) -> None:
        """Names chunks that are stored already, and that another object or `in_use` is keeping."""
        manifest.format_version = FORMAT_VERSION
        body = manifest.SerializeToString()
        with self.in_use():
            write_atomically(self._objects / object_id, hashlib.sha256(body).digest() + body)

    def touch(self, object_id: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._objects / object_id)

    def last_used(self, prefix: str) -> dict[str, float]:
        """When each object with such an id was last written or touched."""
        times = {}
        for path in self._objects.glob(f"{prefix}*"):
            with suppress(FileNotFoundError):
                times[path.name] = path.stat().st_mtime
        return times

    def unpack(self, layer: Layer, target: Path, base: Path | None = None) -> None:
        """Writes out a file, checking every chunk. After a failure the target must not be used."""
        if base:
            clone(base, target, self.keep_free)
        else:
            make_empty(target, layer.size)
        self.fill(layer, target)

    def fill(self, layer: Layer, target: Path) -> None:
        """Like `unpack`, but lays the pages over a file that exists."""
        room = Room(target.parent, self.keep_free)
        with self.in_use(), open(target, "r+b", 0) as file:

            def unpack_window(window: Window) -> None:
                bits = bits_of(window)
                joined = self._chunks.get(window.digest, bits.bit_count() * PAGE)
                room.take(len(joined))
                write_pages(file.fileno(), window.index, bits, joined)

            _in_parallel(unpack_window, layer.windows, _READERS)
            file.truncate(layer.size)

    def delete(self, object_id: str) -> None:
        (self._objects / object_id).unlink(missing_ok=True)

    def sweep(self, images_in_use: Collection[str]) -> bool:
        """Removes the images and chunks that nothing needs. False if the store was in use."""
        try:
            with self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._sweep(set(images_in_use))
        except BlockingIOError:
            return False
        except (CorruptError, CaissonError) as error:
            # An unreadable manifest may be mended, and could need any chunk.
            log.error("not sweeping the store", extra={"error": str(error)})
        return True

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds off the sweep."""
        with self._locked(fcntl.LOCK_SH):
            yield

    def _sweep(self, images: set[str]) -> None:
        live: set[str] = set()
        # Images come last, when it is known which of them snapshots need.
        for name in sorted(os.listdir(self._objects), key=lambda n: n.startswith(IMAGE_PREFIX)):
            if name.startswith(".") or (name.startswith(IMAGE_PREFIX) and name not in images):
                self.delete(name)
                continue
            try:
                manifest = self.manifest(name)
            except CorruptError:
                if self.exists(name):
                    raise
                continue
            images.update(manifest.blueprint.images.values())
            for layer in manifest.files.values():
                live.update(window.digest.hex() for window in layer.windows)
        self._chunks.remove_all_but(live)

    @contextmanager
    def _locked(self, operation: int) -> Iterator[None]:
        folder = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(folder, operation)
            yield
        finally:
            os.close(folder)
