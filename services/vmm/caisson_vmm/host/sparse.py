"""Copies of large files that cost only what the files hold."""

import ctypes
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from caisson_vmm.host.disk_budget import require_space

_FICLONE = 0x40049409
_NO_REFLINK = (errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.ENOTTY)
# FALLOC_FL_PUNCH_HOLE, which must go with FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 0x03

_libc = ctypes.CDLL(None, use_errno=True)


def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The (start, end) of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def punch(descriptor: int, start: int, length: int) -> None:
    if _libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(length)):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        offset, rest = offset + written, rest[written:]


def make_empty(path: Path, size: int) -> None:
    with open(path, "xb") as file:
        file.truncate(size)


def _reflink(old: IO[bytes], new: IO[bytes]) -> bool:
    try:
        fcntl.ioctl(new, _FICLONE, old.fileno())
    except OSError as error:
        if error.errno not in _NO_REFLINK:
            raise
        return False
    return True


def has_reflinks(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as old, tempfile.TemporaryFile(dir=folder) as new:
        return _reflink(old, new)


def clone(source: Path, target: Path, keep_free: int = 0) -> None:
    """A reflink where the file system has them (btrfs, XFS), and a sparse copy elsewhere."""
    with open(source, "rb", 0) as old, open(target, "xb", 0) as new:
        if _reflink(old, new):
            return
        status = os.fstat(old.fileno())
        require_space(target.parent, status.st_blocks * 512 + keep_free)
        new.truncate(status.st_size)
        for start, end in data_ranges(old.fileno()):
            new.seek(start)
            while new.tell() < end:
                if not os.sendfile(new.fileno(), old.fileno(), new.tell(), end - new.tell()):
                    raise OSError(errno.EIO, "shrank while it was copied", str(source))


def share(source: Path, target: Path) -> None:
    """Gives an immutable file a second name, which keeps it alive and shares its page cache."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        clone(source, target)
        target.chmod(0o444)
