"""Describes, lists, moves and removes what is at a path."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from google.protobuf.timestamp_pb2 import Timestamp

from caisson_guest import accounts, errors
from caisson_guest.errors import AgentError, as_text
from caisson_proto.api.v1 import file_pb2

_TYPES = {
    stat.S_IFREG: file_pb2.FILE_TYPE_FILE,
    stat.S_IFDIR: file_pb2.FILE_TYPE_FOLDER,
    stat.S_IFLNK: file_pb2.FILE_TYPE_SYMLINK,
}
# The years 1 to 9999, which is all that a Timestamp may hold.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799


def describe(path: str, status: os.stat_result, names: accounts.Accounts) -> file_pb2.FileInfo:
    seconds, nanos = divmod(status.st_mtime_ns, 1_000_000_000)
    target = ""
    if stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            target = os.readlink(path)
    return file_pb2.FileInfo(
        path=as_text(path),
        type=_TYPES.get(stat.S_IFMT(status.st_mode), file_pb2.FILE_TYPE_OTHER),
        size=status.st_size,
        mode=stat.S_IMODE(status.st_mode),
        owner=names.user_name(status.st_uid)[:256],
        group=names.group_name(status.st_gid)[:256],
        modify_time=Timestamp(seconds=min(max(seconds, _EARLIEST), _LATEST), nanos=nanos),
        symlink_target=as_text(target),
    )


def walk(
    folder: str, depth: int | None = None, *, skip_forbidden: bool
) -> Iterator[tuple[str, os.stat_result]]:
    """Depth first and by name, following no links. What vanishes meanwhile is left out."""
    levels = [_children(folder)]
    while levels:
        path = next(levels[-1], None)
        if path is None:
            levels.pop()
            continue
        try:
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode) and (depth is None or len(levels) < depth):
                levels.append(_children(path))
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            continue
        except PermissionError:
            if not skip_forbidden:
                raise


def make_parents(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except FileExistsError as error:
        raise OSError(errno.ENOTDIR, "", error.filename) from error


def move(source: str, destination: str) -> None:
    os.lstat(source)
    make_parents(destination)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # shutil would move the source into an existing folder, where rename replaces an empty one.
        if os.path.isdir(destination):
            if not os.path.isdir(source):
                raise OSError(errno.EISDIR, "") from None
            os.rmdir(destination)
        shutil.move(source, destination, _copy_regular)


def remove(path: str) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif os.path.realpath(path) == "/":
        raise AgentError(errors.INVALID_ARGUMENT, "Cannot remove /. Delete the sandbox instead.")
    else:
        shutil.rmtree(path)


def require_regular(path: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise AgentError(errors.INVALID_ARGUMENT, f"{path} is a folder, not a file.")
    if not stat.S_ISREG(status.st_mode):
        raise AgentError(
            errors.INVALID_ARGUMENT,
            f"{path} is a pipe, socket or device, not a file. Use it from a command.",
        )


def _children(folder: str) -> Iterator[str]:
    prefix = folder.rstrip("/")
    return (f"{prefix}/{name}" for name in sorted(os.listdir(folder)))


def _copy_regular(source: str, destination: str) -> None:
    require_regular(source, os.stat(source))
    shutil.copy2(source, destination)
