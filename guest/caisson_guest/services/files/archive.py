"""Folders as tar streams."""

import io
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.services.files import content, durable, entries, temp_files

_STREAM_BYTES = 64 * 1024
# tar has no type for a socket. It goes as a pipe, so that the reader at least learns of it.
_SPECIAL_TYPES = {
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFSOCK: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}


def pack(folder: str) -> Iterator[bytes]:
    _require_readable(folder)
    pending = bytearray()
    for part in _parts(folder):
        pending += part
        while len(pending) >= content.CHUNK_BYTES:
            yield bytes(pending[: content.CHUNK_BYTES])
            del pending[: content.CHUNK_BYTES]
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def unpack(chunks: Iterable[bytes], folder: str) -> None:
    """Each file arrives whole or not at all; those before a failure stay. Syncs at the end."""
    os.makedirs(folder, exist_ok=True)
    folder = os.path.realpath(folder)
    source = io.BufferedReader(_ChunkReader(iter(chunks)), _STREAM_BYTES)
    folders: list[tuple[str, int, float]] = []
    file_systems = {os.stat(folder).st_dev: folder}
    known_parent = folder
    try:
        with tarfile.open(fileobj=source, mode="r|*", bufsize=_STREAM_BYTES) as archive:
            while member := archive.next():
                # tarfile would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                path = _destination(folder, member.name)
                if not member.isdir():
                    _extract(archive, member, path, folder)
                elif path != folder:
                    os.makedirs(path, exist_ok=True)
                    folders.append((path, member.mode, member.mtime))
                else:
                    continue
                # A volume may be mounted below the folder.
                if (parent := os.path.dirname(path)) != known_parent:
                    file_systems.setdefault(os.stat(parent).st_dev, parent)
                    known_parent = parent
    except (tarfile.TarError, zlib.error, ValueError, OverflowError) as error:
        raise AgentError(
            errors.INVALID_ARGUMENT, f"The upload is not a whole tar archive: {error}."
        ) from error
    while source.read(_STREAM_BYTES):
        pass
    # Last, since a folder may be read-only, and filling it changes its time.
    for path, mode, modified in reversed(folders):
        with suppress(PermissionError, OverflowError, ValueError):
            if not os.path.islink(path):
                os.chmod(path, mode & 0o1777)
                os.utime(path, (modified, modified))
    for path in file_systems.values():
        durable.sync_file_system(path)


def _require_readable(folder: str) -> None:
    """Before the first byte, since a download that fails later over HTTP cannot say why."""
    for path, status in entries.walk(folder, skip_forbidden=False):
        if stat.S_ISREG(status.st_mode):
            with suppress(FileNotFoundError):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))


def _parts(folder: str) -> Iterator[bytes]:
    prefix = len(folder.rstrip("/")) + 1
    for path, status in entries.walk(folder, skip_forbidden=False):
        member = tarfile.TarInfo(path[prefix:])
        member.mode = stat.S_IMODE(status.st_mode)
        member.mtime = int(status.st_mtime)
        member.uid, member.gid = status.st_uid, status.st_gid
        # What vanishes does so before its header is given.
        with suppress(FileNotFoundError):
            if stat.S_ISREG(status.st_mode):
                member.size = status.st_size
                yield from _file_parts(member, path)
            elif stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
                yield member.tobuf()
            elif stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                yield member.tobuf()
            else:
                member.type = _SPECIAL_TYPES[stat.S_IFMT(status.st_mode)]
                member.devmajor = os.major(status.st_rdev)
                member.devminor = os.minor(status.st_rdev)
                yield member.tobuf()


def _file_parts(member: tarfile.TarInfo, path: str) -> Iterator[bytes]:
    """Gives the size in the header, even if the file grows."""
    chunks = content.read(path)
    data = next(chunks, b"")
    yield member.tobuf()
    left = member.size
    while left:
        if not (data := data[:left]):
            raise AgentError(
                errors.WRONG_STATE, f"{path} shrank while it was being copied. Try again."
            )
        yield data
        left -= len(data)
        data = next(chunks, b"") if left else b""
    yield bytes(-member.size % tarfile.BLOCKSIZE)


def _destination(folder: str, name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts:
        return folder
    parent = os.path.realpath(os.path.join(folder, *parts[:-1]))
    if ".." in parts or os.path.commonpath([folder, parent]) != folder:
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"The archive's entry {name[:200]!r} leads outside the folder. Leave it out.",
        )
    return os.path.join(parent, parts[-1])


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, folder: str) -> None:
    entries.make_parents(path)
    if member.isreg() and (source := archive.extractfile(member)):
        with temp_files.beside(path) as file:
            shutil.copyfileobj(source, file, _STREAM_BYTES)
            file.flush()
            os.utime(file.fileno(), (member.mtime, member.mtime))
            os.fchmod(file.fileno(), member.mode & 0o777)
            temp_files.take_name(file, path)
    elif member.issym():
        _clear(path)
        os.symlink(member.linkname, path)
    elif member.isfifo():
        _clear(path)
        os.mkfifo(path, member.mode & 0o777)
    elif not member.islnk():
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"The archive's entry {member.name[:200]!r} is a device, or of an unknown type. "
            "Leave it out.",
        )
    elif (original := _destination(folder, member.linkname)) != path:
        _clear(path)
        os.link(original, path, follow_symlinks=False)


def _clear(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count
