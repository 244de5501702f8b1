"""Reads a file, and writes one: whole or not at all, or in place."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

from caisson_guest.files import entries

# Nearly all that a frame holds, and so little less than the window that two are under way at once.
CHUNK_BYTES = 496 * 1024
PASSING_PREFIX = ".caisson-upload-"


def read(path: str) -> Iterator[bytes]:
    # Checked before it is opened too, as merely opening some devices has an effect.
    entries.require_regular(path, os.stat(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        entries.require_regular(path, os.fstat(descriptor))
        # Some files in /proc wait for more to come.
        with suppress(BlockingIOError):
            while data := os.read(descriptor, CHUNK_BYTES):
                yield data
    finally:
        os.close(descriptor)


@contextmanager
def overwriting(path: str, mode: int | None) -> Iterator[BinaryIO]:
    """Like opening a path to write: links are followed, and an old file's owner and mode stay."""
    path = os.path.realpath(path)
    old = None
    with suppress(FileNotFoundError):
        old = os.stat(path)
    if old is None:
        entries.make_parents(path)
    else:
        entries.require_regular(path, old)
        # Renaming over it needs no right to the file itself, so ask for that here.
        if not os.access(path, os.W_OK):
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    if mode is None:
        mode = stat.S_IMODE(old.st_mode) if old else 0o644
    with replacing(path, mode) as file:
        if old:
            with suppress(PermissionError):
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
        yield file


@contextmanager
def creating(path: str, mode: int | None) -> Iterator[BinaryIO]:
    """Refuses a path that is taken, before the block and again after it."""
    if os.path.lexists(path):
        raise OSError(errno.EEXIST, "")
    entries.make_parents(path)
    with replacing(path, 0o644 if mode is None else mode, exclusive=True) as file:
        yield file


@contextmanager
def in_place(path: str, mode: int | None) -> Iterator[BinaryIO]:
    try:
        entries.require_regular(path, os.stat(path))
    except FileNotFoundError:
        entries.make_parents(path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY
    with open(os.open(path, flags, 0o644), "wb") as file:
        entries.require_regular(path, os.fstat(file.fileno()))
        with suppress(PermissionError):
            os.fchown(file.fileno(), os.geteuid(), os.getegid())
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        yield file


@contextmanager
def replacing(path: str, mode: int, exclusive: bool = False) -> Iterator[BinaryIO]:
    """The new file has no name until the block has ended well, so nothing is ever left behind."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        with open(os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder), "wb") as file:
            yield file
            file.flush()
            os.fchmod(file.fileno(), mode)
            _give_name(file.fileno(), folder, os.path.basename(path), exclusive)
    finally:
        os.close(folder)


@cache
def own_descriptors() -> int:
    """Held open, since a thread with another root cannot reach /proc."""
    return os.open("/proc/self/fd", os.O_PATH | os.O_DIRECTORY)


def _give_name(descriptor: int, folder: int, name: str, exclusive: bool) -> None:
    def link(to: str) -> None:
        os.link(str(descriptor), to, src_dir_fd=own_descriptors(), dst_dir_fd=folder)

    try:
        link(name)
    except FileExistsError:
        if exclusive:
            raise
        # A link cannot replace a file, and a rename can.
        passing = f"{PASSING_PREFIX}{os.urandom(8).hex()}"
        link(passing)
        try:
            os.rename(passing, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(passing, dir_fd=folder)
            raise
