"""Reads a local file, or a local folder as a tar archive, in constant memory."""

import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 512 << 10


def read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def pack_folder(root: Path) -> Iterator[bytes]:
    """Links are packed as links, and never followed. Devices, sockets and pipes are left out."""
    pending = bytearray()
    for piece in _pieces(root):
        pending += piece
        if len(pending) >= _CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _pieces(root: Path) -> Iterator[bytes]:
    folders = [root]
    while folders:
        for path in sorted(folders.pop().iterdir()):
            status = path.lstat()
            entry = tarfile.TarInfo(path.relative_to(root).as_posix())
            entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                entry.type = tarfile.DIRTYPE
                folders.append(path)
            elif stat.S_ISLNK(status.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                entry.size = status.st_size
            else:
                continue
            yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
            if entry.size:
                yield from _content(path, entry.size)


def _content(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        left = size
        while left:
            chunk = file.read(min(left, _CHUNK_BYTES))
            if not chunk:
                raise OSError(f"{path} shrank while it was being copied. Try again.")
            left -= len(chunk)
            yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)
