"""A response's body in the store: one chunk for each segment. Methods block."""

import secrets
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import Manifest, Segment, StoredFile
from caisson_vmm.host.disk_budget import require_space
from caisson_vmm.model.pages import SEGMENT, pages_in
from caisson_vmm.store.delta import Delta, Patch
from caisson_vmm.store.keys import Key
from caisson_vmm.store.manifests import CONTENT
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.pieces import chunk_size, extents
from caisson_vmm.store.writer import ObjectWriter


def read_segment(objects: Objects, piece: Segment | None, start: int, end: int) -> bytes:
    """Those bytes of a segment. Pages of zeros are in no chunk."""
    content = bytearray(end - start)
    for first, last, at in extents(piece) if piece else ():
        low, high = max(first, start), min(last, end)
        if piece and low < high:
            offset, size = at + low - first, high - low
            part = objects.cache.get(piece.digest, offset, size)
            if part is None or len(part) != size:
                chunk = objects.fetch_chunk(piece.digest, chunk_size(piece))
                objects.cache.offer(piece.digest, chunk)
                part = chunk[offset : offset + size]
            content[low - start : high - start] = part
    return bytes(content)


class BodyWriter:
    """Only the segment that is not yet full waits on this worker's disk, and none in memory."""

    def __init__(self, objects: Objects, object_id: str, scratch: Path) -> None:
        self.size = 0
        # By their segments' indexes.
        self.pieces: dict[int, Segment] = {}
        self._objects = objects
        self._object_id = object_id
        self._tail = scratch / f"response-{secrets.token_hex(16)}"
        self._tail_start = 0
        self._exits = ExitStack()
        self._exits.callback(self._tail.unlink, missing_ok=True)

    def close(self) -> None:
        self._exits.close()

    def append(self, data: bytes) -> None:
        while data:
            room = self._tail_start + SEGMENT - self.size
            part, data = data[:room], data[room:]
            require_space(self._tail.parent, self._objects.keep_free + len(part))
            with self._tail.open("ab") as file:
                file.write(part)
            self.size += len(part)
            if len(part) == room:
                self._store_tail()

    def read_tail(self, offset: int, limit: int) -> bytes | None:
        """None if those bytes are in `pieces`."""
        if offset < self._tail_start:
            return None
        with self._tail.open("rb") as file:
            file.seek(offset - self._tail_start)
            return file.read(limit)

    def commit(self, head: bytes) -> None:
        if self.size > self._tail_start:
            self._store_tail()
        file = StoredFile(size=self.size, segments=self.pieces.values())
        manifest = Manifest(files={CONTENT: file}, response_head=head)
        self._writer.add(self._object_id, manifest, self._key)
        self._writer.commit()

    @cached_property
    def _key(self) -> Key:
        return self._objects.keys.for_object(self._object_id)

    @cached_property
    def _writer(self) -> ObjectWriter:
        return self._exits.enter_context(closing(self._objects.writer(cached=True, slow=True)))

    def _store_tail(self) -> None:
        start = self._tail_start
        tail = Patch(self._tail, pages_in([(start, self.size)]), origin=-start)
        for piece in self._writer.put_file(Delta(self.size, [tail]), self._key).segments:
            self.pieces[piece.index] = piece
        self._tail_start = self.size
        self._tail.unlink()
