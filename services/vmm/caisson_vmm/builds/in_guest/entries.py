"""Entries of a tar stream, and the files that they become."""

import io
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from . import StepError

_BUFFER_BYTES = 1 << 16


@contextmanager
def reading(stream: BinaryIO) -> Iterator[tarfile.TarFile]:
    # Go reads no bytes at all as an archive with no entries, and some images have such a layer.
    if isinstance(stream, io.BufferedReader) and not stream.peek(1):
        stream = io.BytesIO(bytes(tarfile.BLOCKSIZE))
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER_BYTES) as archive:
            yield archive
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise StepError(f"This is not a whole tar archive: {error}.") from None


def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        # tarfile would keep every header.
        archive.members.clear()  # type: ignore[attr-defined]
        yield member


def rooted(name: str) -> str:
    """An absolute path without `..`."""
    return os.path.normpath("/" + name.lstrip("/"))


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def remove(path: str) -> None:
    if is_real_folder(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def write(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, locate: Callable[[str], str]
) -> bool:
    """Replaces what is at the path, and never writes through it. False for a device."""
    if member.isdir() and is_real_folder(path):
        return True
    remove(path)
    if member.isdir():
        os.mkdir(path)
    elif member.isreg() and (content := archive.extractfile(member)):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, _BUFFER_BYTES)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        os.link(locate(member.linkname), path, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(path)
    else:
        return False
    return True


def set_permissions(path: str, uid: int, gid: int, mode: int) -> None:
    # In this order, since a change of owner clears the set-user-id bit.
    os.lchown(path, uid, gid)
    if not os.path.islink(path):
        os.chmod(path, mode)
