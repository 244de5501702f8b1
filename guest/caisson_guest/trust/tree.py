"""Reads and changes the files of a tree that nobody vouches for, and records each change."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_MAX_FILE_BYTES = 16 << 20

# A file's content, a link's target, or nothing.
State = bytes | str | None


@contextmanager
def inside(root: str) -> Iterator[None]:
    """Makes a folder this process's root for the block, in which nothing may be imported."""
    outer_root, outer_cwd = (os.open(path, os.O_PATH) for path in ("/", "."))
    try:
        os.chroot(root)
        os.chdir("/")
        yield
    finally:
        os.fchdir(outer_root)
        os.chroot(".")
        os.fchdir(outer_cwd)
        os.close(outer_root)
        os.close(outer_cwd)


def read(path: str) -> bytes:
    """Empty if there is no such file. A device or a pipe is never opened."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
        raise OSError(errno.EINVAL, "It is not a plain file of up to 16 MiB", path)
    with open(path, "rb") as file:
        return file.read(_MAX_FILE_BYTES)


def state_of(path: str) -> State:
    if os.path.islink(path):
        return os.readlink(path)
    return read(path) if os.path.exists(path) else None


def put(path: str, state: State, mode: int = 0o644) -> None:
    """A file that is there keeps its owner, its mode and its other names."""
    if isinstance(state, bytes) and os.path.isfile(path) and not os.path.islink(path):
        with open(path, "r+b") as file:
            # Room first, so that a full disk leaves the file as it was.
            if (size := os.path.getsize(path)) < len(state):
                try:
                    os.posix_fallocate(file.fileno(), size, len(state) - size)
                except OSError:
                    file.truncate(size)
                    raise
            file.write(state)
            file.truncate()
        return
    with suppress(FileNotFoundError):
        os.unlink(path)
    if isinstance(state, str):
        os.symlink(state, path)
    elif state is not None:
        with open(path, "xb") as file:
            file.write(state)
        _adopt(path, mode)


def _adopt(path: str, mode: int) -> None:
    """What is new belongs to whoever has its folder, as it must in a home."""
    folder = os.stat(os.path.dirname(path))
    os.chown(path, folder.st_uid, folder.st_gid)
    os.chmod(path, mode)


class Editor:
    """Makes the folders on the way. Every path that it records is free of links."""

    def __init__(self, may_make: Callable[[str], bool] = lambda _: True) -> None:
        """A file fails with an OSError if it needs a folder that `may_make` refuses."""
        self._may_make = may_make
        self.before: dict[str, State] = {}
        self.after: dict[str, State] = {}
        # Of each changed file and all folders above it: the mtime, or None for one that is new.
        self.times: dict[str, int | None] = {}

    def write(self, path: str, content: bytes, mode: int = 0o644) -> None:
        """Follows a link, so that all names of a store still lead to the same file."""
        self.replace(os.path.realpath(path), content, mode)

    def replace(self, path: str, state: State, mode: int = 0o644) -> None:
        folder, name = os.path.split(path)
        path = os.path.join(folder := os.path.realpath(folder), name)
        if (before := state_of(path)) == state:
            return
        self._enter(folder)
        self._note_time(path)
        self.before.setdefault(path, before)
        self.after[path] = state
        put(path, state, mode)

    def _enter(self, folder: str) -> None:
        if folder in self.times:
            return
        if folder != "/":
            self._enter(os.path.dirname(folder))
        if not os.path.lexists(folder) and not self._may_make(folder):
            raise FileNotFoundError(errno.ENOENT, "The folder is not to be made", folder)
        self._note_time(folder)
        if self.times[folder] is None:
            os.mkdir(folder)
            _adopt(folder, 0o700 if folder.endswith("/.pki") else 0o755)

    def _note_time(self, path: str) -> None:
        self.times.setdefault(path, os.lstat(path).st_mtime_ns if os.path.lexists(path) else None)
