"""Refuses a write that would take the free space that the worker keeps."""

import errno
import os
import shutil
import threading
from pathlib import Path


def _full(folder: Path) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def require_room(folder: Path, size: int) -> None:
    """Fails as a full disk does, before the database and running sandboxes meet one."""
    if shutil.disk_usage(folder).free < size:
        raise _full(folder)


class Room:
    """Free space for one job. It counts what it takes, since btrfs shows that only at a commit."""

    def __init__(self, folder: Path, keep_free: int) -> None:
        self._folder = folder
        self._keep_free = keep_free
        self._left = shutil.disk_usage(folder).free - keep_free
        self._lock = threading.Lock()

    def take(self, size: int) -> None:
        with self._lock:
            self._left -= size
        if self._left < 0:
            raise _full(self._folder)
        require_room(self._folder, size + self._keep_free)
