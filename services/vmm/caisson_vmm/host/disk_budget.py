"""The free space that the worker keeps. A write that would take it is refused."""

import asyncio
import errno
import os
import shutil
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO


def _full(folder: Path) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def require_space(folder: Path, size: int) -> None:
    """Fails as a full disk does, before the database and running sandboxes meet one."""
    if shutil.disk_usage(folder).free < size:
        raise _full(folder)


class DiskBudget:
    """Free space for one job. It counts what it takes, since btrfs shows that only at a commit."""

    def __init__(self, folder: Path, keep_free: int) -> None:
        self._folder = folder
        self._keep_free = keep_free
        self._left = shutil.disk_usage(folder).free - keep_free
        self._lock = threading.Lock()

    def spend(self, size: int) -> None:
        with self._lock:
            self._left -= size
        if self._left < 0:
            raise _full(self._folder)
        require_space(self._folder, size + self._keep_free)


class Ballast:
    """Space that is held, so that there is some to free when someone else has filled the disk.

    Its file has no name, and so ends with the process.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._size = size
        self._file: IO[bytes] | None = None

    async def take(self) -> None:
        if self._size and not self._file:
            with suppress(OSError):
                self._file = await asyncio.to_thread(self._allocate)

    def release(self) -> int:
        """Gives the bytes that it freed."""
        file, self._file = self._file, None
        if not file:
            return 0
        file.close()
        return self._size

    def _allocate(self) -> IO[bytes]:
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))
            os.posix_fallocate(file.fileno(), 0, self._size)
            stack.pop_all()
        return file
