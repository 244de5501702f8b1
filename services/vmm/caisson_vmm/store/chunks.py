"""Chunks: zstd frames, named by the SHA-256 of what they hold."""

import hashlib
import mmap
import threading
from contextlib import suppress
from pathlib import Path

import zstandard

from caisson_lib.base.files import sync_path, write_atomically
from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import SEGMENT

CHUNKS = "chunks"


class _Buffers(threading.local):
    """Faulting in fresh memory for each chunk would cost more than reading and checking it."""

    def __init__(self) -> None:
        self.packed = memoryview(mmap.mmap(-1, 2 * SEGMENT, mmap.MAP_PRIVATE))
        self.content = memoryview(mmap.mmap(-1, SEGMENT + 1, mmap.MAP_PRIVATE))
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=2 * SEGMENT)


_buffers = _Buffers()


def chunk_key(digest: bytes) -> str:
    return f"{CHUNKS}/{digest.hex()[:2]}/{digest.hex()}"


def missing(digest: bytes) -> CorruptError:
    return CorruptError(f"chunk {digest.hex()} is missing")


def pack(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(data)


def checked(frame: bytes | memoryview, digest: bytes, size: int) -> memoryview:
    """A frame's content, valid until this thread's next call."""
    data = _unpacked(frame, digest, size)
    if hashlib.sha256(data).digest() != digest:
        raise CorruptError(f"chunk {digest.hex()} fails its checksum")
    return data


def read_frame(root: Path, digest: bytes) -> memoryview:
    """Unchecked, and valid until this thread's next call."""
    try:
        with open(root / chunk_key(digest), "rb") as file:
            return _buffers.packed[: file.readinto(_buffers.packed)]
    except FileNotFoundError:
        raise missing(digest) from None


def _unpacked(frame: bytes | memoryview, digest: bytes, size: int) -> memoryview:
    try:
        # With room for the whole frame, zstd decodes it in one pass, straight into the buffer.
        if (
            _buffers.decompressor.stream_reader(frame, 2 * SEGMENT).readinto(_buffers.content)
            != size
        ):
            raise CorruptError(f"chunk {digest.hex()} has the wrong size")
    except zstandard.ZstdError:
        raise CorruptError(f"chunk {digest.hex()} cannot be decompressed") from None
    return _buffers.content[:size]


def write_chunk(root: Path, digest: bytes, data: bytes, budget: DiskBudget) -> int:
    """Stores data durably in a folder, and gives its size on disk."""
    # A chunk that is damaged is written again, not passed on to one more snapshot.
    with suppress(CorruptError):
        stored = read_frame(root, digest)
        if data.startswith(_unpacked(stored, digest, len(data))):
            return len(stored)
    frame, path = pack(data), root / chunk_key(digest)
    budget.spend(len(frame))
    with suppress(FileExistsError):
        path.parent.mkdir()
        sync_path(root / CHUNKS)
    write_atomically(path, frame)
    return len(frame)
