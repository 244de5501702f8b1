"""Named objects, each a manifest of files. Methods block, and are safe in any thread.

    objects/ID            a manifest
    chunks/XX/NAME        up to 2 MiB of pages
    hints/ID              the working set of the last start from a snapshot

An object exists once its manifest does, and that is written after its chunks are durable.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path

from caisson_lib.cluster.lease import uptime
from caisson_proto.vmm.v1.storage_pb2 import (
    MachineSpec,
    Manifest,
    References,
    Segment,
    StoredFile,
    WorkingSet,
)
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.host.sparse import make_empty, write_all
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store import chunks
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.cipher import decrypt, encrypt
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.keys import KEY_ID_BYTES, Key, Keys
from caisson_vmm.store.manifests import (
    CONTENT,
    chunks_of,
    decode,
    decode_image,
    encode_pin,
    image_object,
    object_key,
    references,
)
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.pieces import chunk_size, extents
from caisson_vmm.store.writer import ObjectWriter

log = logging.getLogger(__name__)

HINTS = "hints"
IMAGE_CHECK_SECONDS = 24 * 3600
_READERS = 8


class Objects(ABC):
    # How often to call `collect_garbage` unasked, where others make garbage too.
    gc_seconds: float | None = None
    # Where nobody else writes: whether anything was stored since the last collection began.
    report_is_stale = False

    def __init__(
        self,
        bucket: Bucket,
        keys: Keys,
        cache: ChunkCache,
        keep_free: int,
        clock: Callable[[], float] = uptime,
    ) -> None:
        """Storing or unpacking fails with ENOSPC rather than leave less than `keep_free` bytes."""
        self.keys = keys
        self.cache = cache
        self.keep_free = keep_free
        self.clock = clock
        self._bucket = bucket
        # For each image that this process has put: its objects, and when it last checked each.
        self._images: dict[str, dict[str, float]] = {}

    @property
    def bucket(self) -> Bucket:
        """To read from. Every write goes through a method here."""
        return self._bucket

    def exists(self, object_id: str) -> bool:
        return self._bucket.exists(object_key(object_id))

    def manifest(self, object_id: str) -> Manifest:
        stored = self._bucket.get(object_key(object_id))
        try:
            manifest = decode(object_id, stored, self.keys)
        except CorruptError:
            # An upgrade may have replaced version 1 meanwhile, which is then refused.
            if stored is None or (newer := self._bucket.get(object_key(object_id))) == stored:
                raise
            manifest = decode(object_id, newer, self.keys)
        self.note(object_id, manifest)
        return manifest

    def references(self, object_id: str) -> References:
        """It needs no key."""
        return references(object_id, self._bucket.get(object_key(object_id)))

    def image(self, snapshot: Manifest, name: str) -> StoredFile:
        """One of the images that a snapshot names."""
        stored = self._get(object_key(snapshot.image_objects[name]))
        return decode_image(snapshot, name, stored, self.keys)

    def writer(self, cached: bool = False, *, slow: bool = False) -> ObjectWriter:
        """With `cached`, this worker keeps the chunks, to start from.

        A `slow` one holds back no garbage, so it may build on no other object.
        """
        return ObjectWriter(self, cached, slow)

    def put(
        self,
        object_id: str,
        files: Mapping[str, Delta],
        key: Key,
        spec: MachineSpec | None = None,
    ) -> Manifest:
        """Stores an object durably, in place of any that has its id."""
        with closing(self.writer()) as writer:
            stored = {name: writer.put_file(delta, key) for name, delta in files.items()}
            writer.add(object_id, manifest := Manifest(files=stored, spec=spec), key)
            writer.commit()
        return manifest

    def publish(self, object_id: str, manifest: Manifest, key: Key) -> Manifest:
        """Names chunks that are stored already, and that another object or `in_use` is keeping.

        Those that are plain, or another tenant's, are stored again under this key.
        """
        with closing(self.writer()) as writer:
            writer.add(object_id, manifest, key)
            writer.commit()
        return manifest

    def put_image(self, image_id: str, source: Path | StoredFile, key: Key) -> str:
        """Stores an image unless it is there, and gives its object. Once a day, repairs it."""
        object_id = image_object(key, image_id)
        checks = self._images.setdefault(image_id, {})
        checks.setdefault(object_id, 0)
        stored = self._stored_image(object_id)
        if isinstance(source, StoredFile):
            if not stored:
                self.publish(object_id, Manifest(files={CONTENT: source}), key)
        elif not stored:
            self.put(object_id, {CONTENT: Delta.of_file(source)}, key)
        elif time.time() - max(stored.modified, checks[object_id]) >= IMAGE_CHECK_SECONDS:
            with closing(self.writer()) as writer:
                file = writer.put_file(Delta.of_file(source), key)
                ours = theirs = Manifest(files={CONTENT: file})
                with suppress(CorruptError):
                    theirs = self.manifest(object_id)
                # If they differ, it may be our copy that is damaged.
                if chunks_of(ours) == chunks_of(theirs):
                    writer.add(object_id, ours, key)
                    writer.commit()
                # Chunks from before a rotation have other names in any case.
                elif all(name.startswith(key.id) for name in chunks_of(theirs)):
                    log.error(
                        "a stored image differs from this worker's copy",
                        extra={"image": image_id, "object": object_id},
                    )
            checks[object_id] = time.time()
        return object_id

    def keep_image(self, object_id: str) -> bool:
        """Whether an image's object is there. If so, a writer that is open may name it."""
        return self._stored_image(object_id) is not None

    def image_objects(self, image_ids: Collection[str]) -> set[str]:
        """What this process has stored those images as. It forgets all others."""
        for image_id in self._images.keys() - set(image_ids):
            del self._images[image_id]
        return {name for image_id in image_ids for name in [*self._images.get(image_id, ())]}

    def unpack(self, stored: StoredFile, target: Path) -> None:
        """Writes out a file, checking every chunk. After a failure the target must not be used."""
        make_empty(target, stored.size)
        self.fill(stored, target)

    def fill(self, stored: StoredFile, target: Path) -> None:
        """Like `unpack`, but lays the pages over a file that exists."""
        budget = DiskBudget(target.parent, self.keep_free)
        by_chunk: dict[bytes, list[Segment]] = {}
        for piece in stored.segments:
            by_chunk.setdefault(piece.digest, []).append(piece)
        with self.in_use(), open(target, "r+b", 0) as file:

            def unpack_chunk(pieces: list[Segment]) -> None:
                chunk = memoryview(self.read_chunk(pieces[0].digest, chunk_size(pieces[0])))
                for piece in pieces:
                    runs = list(extents(piece))
                    budget.spend(sum(end - start for start, end, _ in runs))
                    for start, end, at in runs:
                        offset = piece.index * SEGMENT + start
                        write_all(file.fileno(), chunk[at : at + end - start], offset)

            in_parallel(unpack_chunk, by_chunk.values(), _READERS)
            file.truncate(stored.size)

    def delete(self, *object_ids: str) -> None:
        hints = [f"{HINTS}/{name}" for name in object_ids if name.isalnum()]
        self._bucket.delete_all([*map(object_key, object_ids), *hints])
        for name in object_ids:
            self.cache.forget(name)

    def working_set(self, object_id: str) -> WorkingSet | None:
        """It is only a hint, so a damaged one counts as absent."""
        name = f"{HINTS}/{object_id}"
        if len(stored := self._bucket.get(name) or b"") > KEY_ID_BYTES:
            with suppress(CorruptError):
                key = self.keys.by_id(stored[:KEY_ID_BYTES])
                return WorkingSet.FromString(decrypt(key, name, stored[KEY_ID_BYTES:]))
        return None

    def put_working_set(self, object_id: str, working_set: WorkingSet, key: Key) -> None:
        name = f"{HINTS}/{object_id}"
        if self.exists(object_id):
            self._bucket.put(name, key.id + encrypt(key, name, working_set.SerializeToString()))

    def read_chunk(self, name: bytes, size: int) -> bytes:
        cached = self.cache.get(name)
        return cached if cached and len(cached) == size else self.fetch_chunk(name, size)

    def fetch_chunk(self, name: bytes, size: int | None) -> bytes:
        """A chunk's checked content, from the store itself."""
        if (stored := self._get(chunk_key(name))) is None:
            raise chunks.missing(name)
        return chunks.unseal(self.keys, name, stored, size)

    def send(self, key: Key, name: bytes, content: bytes, budget: DiskBudget) -> tuple[int, int]:
        """Gives the chunk's stored size, and how much of that was added."""
        # A chunk that is damaged is written again, not passed on to one more snapshot.
        if (stored := self._stored_chunk(name)) is not None:
            with suppress(CorruptError):
                chunks.unseal(self.keys, name, stored, len(content))
                return len(stored), 0
        self._put_chunk(name, stored := chunks.seal(key, name, content), budget)
        return len(stored), len(stored)

    def pin(self, pin_id: str, names: Collection[bytes]) -> None:
        """Keeps chunks that an object, or `in_use`, is keeping now."""
        self.put_manifest(pin_id, encode_pin(names), References(chunks=names), pinned=set(names))

    def note(self, object_id: str, manifest: Manifest) -> None:
        # Only the scheduler's ids are of use to it, and responses would crowd out snapshots.
        if object_id.isalnum() and not manifest.response_head:
            self.cache.note(object_id, chunks_of(manifest))

    def _ensure_chunk(self, name: bytes) -> None:
        """Stores a chunk again, from the trash or this worker's copy, unless it is in its place."""
        if self._bucket.exists(chunk_key(name)):
            return
        stored = self._get(chunk_key(name))
        if stored is None and chunks.owner_of(name) and (content := self.cache.get(name)):
            key = self.keys.by_id(name[:KEY_ID_BYTES])
            if chunks.name_for(key, content) == name:
                stored = chunks.seal(key, name, content)
        if stored is None:
            raise chunks.missing(name)
        self._bucket.put(chunk_key(name), stored)

    def _get(self, key: str) -> bytes | None:
        """A chunk or an image, wherever the collector has it."""
        return self._bucket.get(key)

    def _stored_chunk(self, name: bytes) -> bytes | None:
        return self._bucket.get(chunk_key(name))

    def _put_chunk(self, name: bytes, stored: bytes, budget: DiskBudget) -> None:
        self._bucket.put(chunk_key(name), stored)

    def _stored_image(self, object_id: str) -> Entry | None:
        return self._bucket.stat(object_key(object_id))

    @abstractmethod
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
        """Writes a manifest, once all that it needs is there.

        `seen` are chunks that were stored or found, none of them before `since`. It gives the time
        since which all but the `pinned` have been.
        """

    @abstractmethod
    def release(self, *pin_ids: str) -> None:
        """Ends pins."""

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Keeps the chunks of an object that is deleted during the block."""

    def keeping(self) -> AbstractContextManager[Callable[[bytes], None]]:
        """Keeps only the chunks that it is given. In a bucket, the grace period does that."""
        return nullcontext(lambda _: None)

    @abstractmethod
    def touch(self, object_id: str) -> None: ...

    @abstractmethod
    def last_used(self, prefix: str) -> dict[str, float]:
        """When each object with such an id was last written or touched."""

    @abstractmethod
    def collect_garbage(self, images_in_use: Collection[str], even_if_early: bool = False) -> bool:
        """Removes the images and chunks that nothing needs. False if some were still in use."""
