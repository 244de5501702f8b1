"""Objects on their way into the store."""

import logging
import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple, Protocol

from caisson_proto.vmm.v1.storage_pb2 import Manifest, References, Segment, StoredFile
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import SEGMENT, Pages, spans, union
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import may_name, name_for
from caisson_vmm.store.delta import Changes, Delta
from caisson_vmm.store.keys import Key
from caisson_vmm.store.manifests import chunks_of, encode, references_of
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.pieces import (
    bits_of,
    by_segment,
    chunk_size,
    extents,
    overlaid,
    pieces_of,
    split,
    to_compact,
)

log = logging.getLogger(__name__)

# More than most hosts can spare in cores, because much of a writer's time is spent waiting.
_THREADS = 8
# How many segments' small changes are in memory at once.
_WINDOW = 32


class Store(Protocol):
    """What a writer needs of `Objects`."""

    cache: ChunkCache
    keep_free: int
    clock: Callable[[], float]

    def in_use(self) -> AbstractContextManager[object]: ...

    def keeping(self) -> AbstractContextManager[Callable[[bytes], None]]: ...

    def read_chunk(self, name: bytes, size: int) -> bytes: ...

    def send(
        self, key: Key, name: bytes, content: bytes, budget: DiskBudget
    ) -> tuple[int, int]: ...

    def put_manifest(
        self,
        object_id: str,
        stored: bytes,
        needs: References,
        *,
        seen: Container[bytes],
        since: float,
        pinned: Container[bytes],
    ) -> float: ...

    def note(self, object_id: str, manifest: Manifest) -> None: ...


class _Part(NamedTuple):
    segment: int
    bits: int
    joined: bytes


class ObjectWriter:
    """No object exists before `commit`. Close it in any case."""

    def __init__(self, objects: Store, cached: bool, slow: bool) -> None:
        # Of the chunks that the store did not have.
        self.added_bytes = 0
        # After `commit`: each chunk that no pin keeps has been seen in the store since then.
        self.seen_at = math.inf
        self._objects = objects
        self._cached = cached
        self._since = objects.clock()
        self._budget = DiskBudget(objects.cache.root, objects.keep_free)
        self._manifests: dict[str, tuple[Manifest, Key]] = {}
        self._staged: dict[bytes, Key] = {}
        # The stored size of each, and how much of that was added.
        self._sent: dict[bytes, tuple[int, int]] = {}
        self._seen: set[bytes] = set()
        self._pinned: set[bytes] = set()
        self._exits = ExitStack()
        self._keep = self._exits.enter_context(objects.keeping())
        if not slow:
            self._exits.enter_context(objects.in_use())

    def close(self) -> None:
        self._exits.close()

    def trust_pinned(self, chunks: Iterable[bytes]) -> None:
        """Says that a pin outlasts this writer, so nobody need look whether the store has them."""
        self._pinned.update(chunks)

    def trust_seen(self, chunks: Iterable[bytes], seen_at: float) -> None:
        """For an object that exists, with its writer's `seen_at`. A bucket limits how old it is."""
        self._seen.update(chunks)
        self._since = min(self._since, seen_at)

    def put_file(self, delta: Delta, key: Key, defer_upload: bool = False) -> StoredFile:
        """Once this returns, the file may change.

        With `defer_upload`, only `commit` waits for anything beyond this host's disk.
        """
        put = partial(self._stage if defer_upload else self._send, key)
        pieces, changed = self._pack(delta.segments(), delta.read, put)
        return overlaid(delta.size, delta.parent.segments, pieces, union(changed, delta.cleared))

    def add(self, object_id: str, manifest: Manifest, key: Key) -> None:
        """`commit` completes the manifest, and may change which chunks it names."""
        self._manifests[object_id] = manifest, key

    def commit(self) -> None:
        """Makes each object durable, in the order of `add`, in place of any that has its id."""
        for object_id, (manifest, key) in self._manifests.items():
            for file in manifest.files.values():
                self._settle(file, key)
            named = chunks_of(manifest)
            in_parallel(self._upload, [item for item in named.items() if item[0] in self._staged])
            for piece in (piece for file in manifest.files.values() for piece in file.segments):
                if piece.digest in self._sent:
                    piece.chunk_stored_bytes = self._sent[piece.digest][0]
            needs = references_of(manifest)
            manifest.stored_bytes = sum(needs.chunk_bytes)
            seen_at = self._objects.put_manifest(
                object_id,
                encode(object_id, manifest, key),
                needs,
                seen=self._sent.keys() | self._seen,
                since=self._since,
                pinned=self._pinned,
            )
            self.seen_at = min(self.seen_at, seen_at)
            self._objects.note(object_id, manifest)
        self.added_bytes = sum(added for _, added in self._sent.values())

    def _settle(self, file: StoredFile, key: Key) -> None:
        """Stores again what is plain or another tenant's, and what earlier saves have scattered."""
        self._rewrite(file, split(file.segments, lambda p: may_name(key.id, p.digest))[1], key)
        try:
            self._rewrite(file, to_compact(file), key)
        except CorruptError as error:  # The rest of the save is still worth having.
            log.error("a save names a damaged chunk", extra={"error": str(error)})

    def _rewrite(self, file: StoredFile, old: Sequence[Segment], key: Key) -> None:
        if not old:
            return
        segments = by_segment(old)
        packed = {piece.digest: chunk_size(piece) for piece in old if piece.first}

        def read(index: int) -> Changes:
            content, bits = bytearray(SEGMENT), 0
            for piece in segments[index]:
                chunk = self._objects.read_chunk(piece.digest, chunk_size(piece))
                if piece.digest in packed:  # Other segments will want it too.
                    self._objects.cache.offer(piece.digest, chunk)
                bits |= bits_of(piece)
                for start, end, at in extents(piece):
                    content[start:end] = chunk[at : at + end - start]
            return Changes(bits, bits, b"".join(content[start:end] for start, end in spans(bits)))

        new, _ = self._pack(sorted(segments), read, partial(self._send, key))
        file.CopyFrom(overlaid(file.size, file.segments, new))

    def _pack(
        self, indexes: Sequence[int], read: Callable[[int], Changes], put: Callable[[bytes], bytes]
    ) -> tuple[list[Segment], Pages]:
        """Half a segment or more is a chunk of its own, which equal files then share.

        Less is joined with its neighbours, so that scattered changes cost few requests.
        """
        pieces: list[Segment] = []
        changed: Pages = {}

        def put_parts(parts: Sequence[_Part]) -> None:
            name = put(b"".join(part.joined for part in parts))
            pieces.extend(pieces_of(name, [(part.segment, part.bits) for part in parts]))

        def read_part(index: int) -> _Part | None:
            changed[index], bits, joined = read(index)
            if 2 * len(joined) < SEGMENT:
                return _Part(index, bits, joined) if bits else None
            put_parts([_Part(index, bits, joined)])
            return None

        groups: list[list[_Part]] = []
        size = SEGMENT
        for start in range(0, len(indexes), _WINDOW):
            window = indexes[start : start + _WINDOW]
            for part in filter(None, in_parallel(read_part, window, _THREADS)):
                if (size := size + len(part.joined)) > SEGMENT:
                    groups.append([])
                    size = len(part.joined)
                groups[-1].append(part)
            in_parallel(put_parts, groups[:-1], _THREADS)
            del groups[:-1]
        in_parallel(put_parts, groups)
        return pieces, changed

    def _stage(self, key: Key, content: bytes) -> bytes:
        name = name_for(key, content)
        self._objects.cache.hold([name])
        self._exits.callback(self._objects.cache.release, [name])
        self._objects.cache.put(name, content, self._budget)
        self._staged[name] = key
        return name

    def _upload(self, chunk: tuple[bytes, int]) -> None:
        name, size = chunk
        if name not in self._sent:
            content = self._objects.read_chunk(name, size)
            self._sent[name] = self._objects.send(self._staged[name], name, content, self._budget)

    def _send(self, key: Key, content: bytes) -> bytes:
        if (name := name_for(key, content)) not in self._sent:
            self._keep(name)
            self._sent[name] = self._objects.send(key, name, content, self._budget)
            if self._cached:
                self._objects.cache.offer(name, content)
        return name
