"""Writes a file. What was there is not touched until the last byte has arrived.

The result is that of `cat > file`. Where nothing could tell the difference, a new file takes the
old one's name, which is one step for readers and across a crash. Otherwise the old file is
rewritten, once there is known to be room.
"""

import errno
import io
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO
from weakref import WeakValueDictionary

from caisson_guest.services.files import content, durable, entries, in_use, metadata, temp_files
from caisson_guest.system import linux
from caisson_proto.api.v1 import file_pb2 as pb

_OPEN = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
# `tail -f` starts over only if it sees the file while that is shorter.
_EMPTY_SECONDS = 0.05
_SMALL_BYTES = 256 * 1024
_REWRITES: WeakValueDictionary[tuple[int, int], threading.Lock] = WeakValueDictionary()
_REWRITES_LOCK = threading.Lock()


@dataclass
class Upload:
    first: pb.WriteFileRequest
    data: Iterable[bytes | memoryview]
    # As the final message says, so it is known once `data` has been read.
    sync: pb.WriteSync.ValueType = pb.WRITE_SYNC_UNSPECIFIED

    def mode(self, default: int) -> int:
        return self.first.mode if self.first.HasField("mode") else default

    def set_attributes(self, file: BinaryIO) -> None:
        first = self.first
        if first.attributes or first.method == pb.WRITE_METHOD_IN_PLACE:
            metadata.replace_attributes(file.fileno(), first.attributes, first.attribute_prefix)

    def sync_file(self, file: BinaryIO) -> None:
        if self.sync != pb.WRITE_SYNC_LATER:
            durable.sync_file(file.fileno())

    def sync_name(self, path: str) -> None:
        if self.sync != pb.WRITE_SYNC_LATER:
            durable.sync_parent(path)


def write(path: str, upload: Upload) -> None:
    in_place = upload.first.method == pb.WRITE_METHOD_IN_PLACE
    exclusive = upload.first.method == pb.WRITE_METHOD_EXCLUSIVE
    if exclusive and os.path.lexists(path):
        raise OSError(errno.EEXIST, "")
    path = os.path.realpath(path)
    if exclusive or not _exists(path):
        entries.make_parents(path)
        _create(path, upload)
        if in_place:
            _show_as_written(path)
    else:
        # Renaming over it needs no right to the file itself, so ask for that here.
        if not os.access(path, os.W_OK):
            os.close(os.open(path, _OPEN))
        (_overwrite_in_place if in_place else _overwrite)(path, upload)
    if upload.sync == pb.WRITE_SYNC_ALL:
        os.sync()


def _exists(path: str) -> bool:
    try:
        entries.require_regular(path, os.stat(path))
    except FileNotFoundError:
        return False
    return True


def _create(path: str, upload: Upload) -> None:
    with temp_files.beside(path) as temp:
        _take_ownership(temp, upload)
        upload.set_attributes(temp)
        temp.writelines(upload.data)
        temp.flush()
        os.fchmod(temp.fileno(), upload.mode(0o644))
        upload.sync_file(temp)
        exclusive = upload.first.method == pb.WRITE_METHOD_EXCLUSIVE
        (temp_files.add_name if exclusive else temp_files.take_name)(temp, path)
    upload.sync_name(path)


def _show_as_written(path: str) -> None:
    """A watch saw the file only get its name. These change nothing, but raise the usual events."""
    with suppress(OSError), open(os.open(path, _OPEN), "wb") as file:
        os.utime(file.fileno())
        if os.fstat(file.fileno()).st_size:
            linux.reserve(file.fileno(), 1)


def _overwrite_in_place(path: str, upload: Upload) -> None:
    with _received(path, upload, prefer_memory=True) as temp:
        _rewrite(path, temp, upload)


def _overwrite(path: str, upload: Upload) -> None:
    with _received(path, upload, prefer_memory=False) as temp:
        # It may have been removed during the upload.
        old = os.stat(path) if _exists(path) else None
        is_in_use = old is not None and in_use.is_in_use(path, old.st_ino)
        if is_in_use or (old and old.st_nlink > 1) or not _replace(path, old, temp, upload):
            _rewrite(path, temp, upload, is_in_use)


@contextmanager
def _received(path: str, upload: Upload, prefer_memory: bool) -> Iterator[BinaryIO]:
    """All of the upload. A small one needs no room, so that a full disk can be made less full."""
    data, head = iter(upload.data), io.BytesIO()
    while head.tell() <= _SMALL_BYTES and (chunk := next(data, None)) is not None:
        head.write(chunk)
    is_small = head.tell() <= _SMALL_BYTES
    if is_small and (prefer_memory or not _has_room(os.statvfs(path), 2 * _SMALL_BYTES)):
        yield head
        return
    with temp_files.anywhere(path) as temp:
        temp.write(head.getvalue())
        temp.writelines(data)
        temp.flush()
        yield temp


def _has_room(disk: os.statvfs_result, size: int) -> bool:
    return size <= disk.f_bavail * disk.f_frsize


def _replace(path: str, old: os.stat_result | None, temp: BinaryIO, upload: Upload) -> bool:
    """False if the temporary file cannot be made the old file's equal, or be given its name."""
    try:
        descriptor = temp.fileno()
        if old:
            os.fchown(descriptor, old.st_uid, old.st_gid)
            metadata.copy_attributes(path, descriptor)
        upload.set_attributes(temp)
        os.fchmod(descriptor, upload.mode(stat.S_IMODE(old.st_mode) if old else 0o644))
        upload.sync_file(temp)
        temp_files.take_name(temp, path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EIO):
            raise
        return False
    upload.sync_name(path)
    return True


def _rewrite(path: str, temp: BinaryIO, upload: Upload, is_in_use: bool = False) -> None:
    size = temp.seek(0, os.SEEK_END)
    temp.seek(0)
    with open(os.open(path, _OPEN | os.O_CREAT, 0o644), "wb") as file, _exclusively(file):
        descriptor = file.fileno()
        old = os.fstat(descriptor)
        entries.require_regular(path, old)
        # /proc and /sys have no blocks at all.
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and not _has_room(disk, size - old.st_blocks * 512):
            raise OSError(errno.ENOSPC, "")
        _apply_settings(file, upload)
        file.truncate(0)
        with suppress(OSError):
            linux.reserve(descriptor, size)
        if is_in_use:
            time.sleep(_EMPTY_SECONDS)
        shutil.copyfileobj(temp, file, content.CHUNK_BYTES)
        file.flush()
        upload.sync_file(file)


def _take_ownership(file: BinaryIO, upload: Upload) -> None:
    if upload.first.method == pb.WRITE_METHOD_IN_PLACE:
        with suppress(PermissionError):
            os.fchown(file.fileno(), os.geteuid(), os.getegid())


def _apply_settings(file: BinaryIO, upload: Upload) -> None:
    _take_ownership(file, upload)
    mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
    if upload.mode(mode) != mode:
        os.fchmod(file.fileno(), upload.mode(mode))
    upload.set_attributes(file)


@contextmanager
def _exclusively(file: BinaryIO) -> Iterator[None]:
    """Keeps two uploads to one file from mixing their bytes."""
    status = os.fstat(file.fileno())
    with _REWRITES_LOCK:
        lock = _REWRITES.setdefault((status.st_dev, status.st_ino), threading.Lock())
    with lock:
        yield
