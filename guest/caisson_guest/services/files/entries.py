"""Lists, moves and removes what is at a path."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.services.files import durable, temp_files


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
    mode = os.lstat(source).st_mode
    make_parents(destination)
    # A command may have just written it, and a name is of no use without its bytes.
    if stat.S_ISREG(mode):
        durable.sync_path(source)
    elif stat.S_ISDIR(mode):
        durable.sync_file_system(source)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(source, destination, stat.S_ISDIR(mode))
        durable.sync_file_system(os.path.dirname(destination))
        remove(source)
    else:
        durable.sync_parent(destination)


def remove(path: str) -> None:
    # The path to it may lead through what is about to go.
    parent = os.path.realpath(os.path.dirname(path))
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif os.path.realpath(path) == "/":
        raise AgentError(errors.INVALID_ARGUMENT, "Cannot remove /. Delete the sandbox instead.")
    else:
        shutil.rmtree(path)
    durable.sync_path(parent)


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


def _copy(source: str, destination: str, is_folder: bool) -> None:
    """To another file system, replacing what a rename would."""
    onto_folder = os.path.isdir(destination) and not os.path.islink(destination)
    if is_folder:
        if os.path.lexists(destination):
            os.rmdir(destination)
        shutil.copytree(source, destination, symlinks=True, copy_function=_copy_regular)
    elif onto_folder:
        raise OSError(errno.EISDIR, "")
    else:
        temp = temp_files.temp_name(destination)
        try:
            _copy_regular(source, temp)
            if not os.path.islink(temp):
                durable.sync_path(temp)
            os.rename(temp, destination)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temp)


def _copy_regular(source: str, destination: str) -> None:
    if not os.path.islink(source):
        require_regular(source, os.stat(source))
    shutil.copy2(source, destination, follow_symlinks=False)
