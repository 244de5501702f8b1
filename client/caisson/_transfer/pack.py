"""Reads a local file, or a local folder as a tar archive, in constant memory."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

SPECIAL = "a device, socket or pipe"
_CHUNK_BYTES = 512 << 10


def read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def pack_folder(root: Path, skipped: dict[str, str]) -> Iterator[bytes]:
    """Notes in `skipped` what it leaves out, and why."""
    return pack_entries(_below(root, skipped))


def pack_entries(entries: Iterable[tuple[str, Path]], with_times: bool = True) -> Iterator[bytes]:
    """Links are packed as links, and never followed. Devices, sockets and pipes are left out."""
    pending = bytearray()
    for name, path in entries:
        for piece in _pieces(name, path, with_times):
            pending += piece
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _below(root: Path, skipped: dict[str, str]) -> Iterator[tuple[str, Path]]:
    folders = [root]
    while folders:
        for path in sorted(folders.pop().iterdir()):
            name, kind = path.relative_to(root).as_posix(), stat.S_IFMT(path.lstat().st_mode)
            if kind in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                yield name, path
            else:
                skipped[name] = SPECIAL
            if kind == stat.S_IFDIR:
                folders.append(path)


def _pieces(name: str, path: Path, with_time: bool) -> Iterator[bytes]:
    status = path.lstat()
    entry = tarfile.TarInfo(name)
    entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime) if with_time else 0
    if stat.S_ISDIR(status.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        entry.size = status.st_size
    else:
        return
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
