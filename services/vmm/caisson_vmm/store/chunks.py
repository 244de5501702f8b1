"""Chunks: zstd frames in files named by the SHA-256 of what they hold."""

import hashlib
import mmap
import threading
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import zstandard

from caisson_lib.files import sync_path, write_atomically
from caisson_vmm.sparse import Room
from caisson_vmm.store.pages import WINDOW


class CorruptError(Exception):
    """Stored bytes are missing, or are not the ones that were written."""


class _Buffers(threading.local):
    """Faulting in fresh memory for each chunk would cost more than reading and checking it."""

    def __init__(self) -> None:
        self.packed = memoryview(mmap.mmap(-1, 2 * WINDOW, mmap.MAP_PRIVATE))
        self.content = memoryview(mmap.mmap(-1, WINDOW + 1, mmap.MAP_PRIVATE))
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=2 * WINDOW)


class Chunks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buffers = _Buffers()

    def put(self, data: bytes, room: Room) -> tuple[bytes, int]:
        """Stores data durably, and gives its digest and its size on disk."""
        digest = hashlib.sha256(data).digest()
        path = self._path(digest)
        # A chunk that has rotted is written again, not passed on to one more snapshot.
        with suppress(CorruptError):
            if data.startswith(self._read(digest, len(data))):
                return digest, path.stat().st_size
        packed = zstandard.ZstdCompressor(level=1).compress(data)
        room.take(len(packed))
        with suppress(FileExistsError):
            path.parent.mkdir()
            sync_path(self._folder)
        write_atomically(path, packed)
        return digest, len(packed)

    def get(self, digest: bytes, size: int) -> memoryview:
        """A chunk's checked content, valid until this thread's next call."""
        data = self._read(digest, size)
        if hashlib.sha256(data).digest() != digest:
            raise CorruptError(f"chunk {digest.hex()} fails its checksum")
        return data

    def remove_all_but(self, live: Container[str]) -> None:
        for path in self._folder.glob("*/*"):
            if path.name not in live:
                path.unlink()

    def _read(self, digest: bytes, size: int) -> memoryview:
        packed, content = self._buffers.packed, self._buffers.content
        try:
            with open(self._path(digest), "rb") as file:
                frame = packed[: file.readinto(packed)]
            # With room for the whole frame, zstd decodes it in one pass, straight into the buffer.
            if (
                self._buffers.decompressor.stream_reader(frame, len(packed)).readinto(content)
                != size
            ):
                raise CorruptError(f"chunk {digest.hex()} has the wrong size")
        except FileNotFoundError:
            raise CorruptError(f"chunk {digest.hex()} is missing") from None
        except zstandard.ZstdError:
            raise CorruptError(f"chunk {digest.hex()} cannot be decompressed") from None
        return content[:size]

    def _path(self, digest: bytes) -> Path:
        return self._folder / digest.hex()[:2] / digest.hex()
