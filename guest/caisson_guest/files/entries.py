"""Lists, moves and removes what is at a path."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator

from caisson_guest import errors
from caisson_guest.errors import AgentError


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
