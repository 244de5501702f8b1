"""Named objects, each a manifest of files. Methods block, and are safe in any thread.

    objects/ID            a manifest
    chunks/XX/SHA256      one segment's pages

An object exists once its manifest does, and that is written after its chunks are durable.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest, Segment, StoredFile
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.host.sparse import clone, make_empty
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE, bits_of, to_segment
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.delta import Delta, write_pages
from caisson_vmm.store.manifests import decode, object_key
from caisson_vmm.store.parallel import in_parallel

# More than most hosts can spare in cores, because much of a writer's time is spent waiting.
_WRITERS = 8
IMAGE_CHECK_SECONDS = 24 * 3600


class ObjectWriter(ABC):
    """Objects on their way into the store. None exists before `commit`. Close it in any case."""

    def __init__(self) -> None:
        self._manifests: dict[str, Manifest] = {}

    def add(
        self, object_id: str, files: Mapping[str, Delta], spec: MachineSpec | None = None
    ) -> Manifest:
        """Once this returns, the files may change."""
        manifest = Manifest(spec=spec)

        def put_segment(item: tuple[str, int]) -> tuple[str, Segment, int] | None:
            name, index = item
            bits, joined = files[name].read(index)
            if not bits:
                return None
            digest, size = self._put_chunk(joined)
            return name, to_segment(index, bits, digest), size

        for name, delta in files.items():
            manifest.files[name].size = delta.size
        segments = [(name, index) for name, delta in files.items() for index in delta.segments()]
        sizes = {}
        for name, segment, size in filter(None, in_parallel(put_segment, segments, _WRITERS)):
            manifest.files[name].segments.append(segment)
            sizes[segment.digest] = size
        manifest.stored_bytes = sum(sizes.values())
        self._manifests[object_id] = manifest
        return manifest

    def commit(self) -> None:
        """Makes each object durable, in the order of `add`, in place of any that has its id."""
        for object_id, manifest in self._manifests.items():
            self._publish(object_id, manifest)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _put_chunk(self, data: bytes) -> tuple[bytes, int]:
        """Gives its digest and its stored size."""

    @abstractmethod
    def _publish(self, object_id: str, manifest: Manifest) -> None: ...


class Objects(ABC):
    # How often to call `collect_garbage` unasked, where others make garbage too.
    gc_seconds: float | None = None

    def __init__(self, bucket: Bucket, keep_free: int, readers: int) -> None:
        """Storing or unpacking fails with ENOSPC rather than leave less than `keep_free` bytes."""
        self.keep_free = keep_free
        self._bucket = bucket
        self._readers = readers
        self._images_checked: dict[str, float] = {}

    def exists(self, object_id: str) -> bool:
        return self._bucket.exists(object_key(object_id))

    def manifest(self, object_id: str) -> Manifest:
        return decode(object_id, self._bucket.get(object_key(object_id)))

    def put(
        self, object_id: str, files: Mapping[str, Delta], spec: MachineSpec | None = None
    ) -> Manifest:
        """Stores an object durably, in place of any that has its id."""
        with closing(self.writer()) as writer:
            manifest = writer.add(object_id, files, spec)
            writer.commit()
        return manifest

    def put_image(self, image_id: str, name: str, path: Path) -> None:
        """Stores a file as an image unless that is there. Once a day, repairs one that is."""
        if not (stored := self._stored_image(image_id)):
            self.put(image_id, {name: Delta.of_file(path)})
            return
        checked = max(stored.modified, self._images_checked.get(image_id, 0))
        if time.time() - checked < IMAGE_CHECK_SECONDS:
            return
        with closing(self.writer()) as writer:
            ours = theirs = writer.add(image_id, {name: Delta.of_file(path)})
            with suppress(CorruptError):
                theirs = self.manifest(image_id)
            # If they differ, it may be our copy that is damaged.
            if ours.files == theirs.files:
                writer.commit()
        self._images_checked[image_id] = time.time()

    def unpack(self, stored: StoredFile, target: Path, base: Path | None = None) -> None:
        """Writes out a file, checking every chunk. After a failure the target must not be used."""
        if base:
            clone(base, target, self.keep_free)
        else:
            make_empty(target, stored.size)
        self.fill(stored, target)

    def fill(self, stored: StoredFile, target: Path) -> None:
        """Like `unpack`, but lays the pages over a file that exists."""
        budget = DiskBudget(target.parent, self.keep_free)
        with self.in_use(), open(target, "r+b", 0) as file:

            def unpack_segment(segment: Segment) -> None:
                bits = bits_of(segment)
                joined = self._chunk(segment.digest, bits.bit_count() * PAGE)
                budget.spend(len(joined))
                write_pages(file.fileno(), segment.index, bits, joined)

            in_parallel(unpack_segment, stored.segments, self._readers)
            file.truncate(stored.size)

    def delete(self, *object_ids: str) -> None:
        self._bucket.delete_all([*map(object_key, object_ids)])

    def cached(self) -> list[str]:
        """Snapshots, volume revisions and templates whose own chunks are all in the local cache.

        The latest used come first. It waits for no disk and no network.
        """
        return []

    def trim_cache(self) -> None:
        return None

    def _stored_image(self, image_id: str) -> Entry | None:
        return self._bucket.stat(object_key(image_id))

    @abstractmethod
    def writer(self, defer_upload: bool = False) -> ObjectWriter:
        """With `defer_upload`, only `commit` waits for anything beyond this host's disk."""

    @abstractmethod
    def publish(self, object_id: str, manifest: Manifest) -> None:
        """Names chunks that are stored already, and that another object or `in_use` is keeping."""

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Keeps the chunks of an object that is deleted during the block."""

    @abstractmethod
    def touch(self, object_id: str) -> None: ...

    @abstractmethod
    def last_used(self, prefix: str) -> dict[str, float]:
        """When each object with such an id was last written or touched."""

    @abstractmethod
    def collect_garbage(self, images_in_use: Collection[str]) -> bool:
        """Removes the images and chunks that nothing needs. False if some were still in use."""

    @abstractmethod
    def _chunk(self, digest: bytes, size: int) -> memoryview:
        """A chunk's checked content, valid until this thread's next call."""
