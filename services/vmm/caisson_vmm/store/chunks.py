"""Chunks: zstd frames in files named by the SHA-256 of what they hold."""

import hashlib
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import zstandard

from caisson_lib.files import write_atomically


class CorruptError(Exception):
    """Stored bytes are missing, or are not the ones that were written."""


class Chunks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, data: bytes) -> tuple[bytes, int]:
        """Stores data durably, and gives its digest and its size on disk."""
        digest = hashlib.sha256(data).digest()
        path = self._path(digest)
        # A chunk that has rotted is written again, not passed on to one more snapshot.
        with suppress(CorruptError):
            if self._read(digest, len(data)) == data:
                return digest, path.stat().st_size
        packed = zstandard.ZstdCompressor(level=1).compress(data)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, packed)
        return digest, len(packed)

    def get(self, digest: bytes, size: int) -> bytes:
        data = self._read(digest, size)
        if hashlib.sha256(data).digest() != digest:
            raise CorruptError(f"chunk {digest.hex()} fails its checksum")
        return data

    def remove_all_but(self, live: Container[str]) -> None:
        for path in self._folder.glob("*/*"):
            if path.name not in live:
                path.unlink()

    def _read(self, digest: bytes, size: int) -> bytes:
        try:
            packed = self._path(digest).read_bytes()
            # The header says how much to allocate, so it is checked first.
            if zstandard.frame_content_size(packed) != size:
                raise CorruptError(f"chunk {digest.hex()} has the wrong size")
            return zstandard.ZstdDecompressor().decompress(packed)
        except FileNotFoundError:
            raise CorruptError(f"chunk {digest.hex()} is missing") from None
        except zstandard.ZstdError:
            raise CorruptError(f"chunk {digest.hex()} cannot be decompressed") from None

    def _path(self, digest: bytes) -> Path:
        return self._folder / digest.hex()[:2] / digest.hex()
