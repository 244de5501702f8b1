"""Makes changes outlast the VM.

ext4 commits its journal in order, and syncing a folder commits all of it. So one folder's sync
also covers the parents that were made for it, and the other side of a rename.
"""

import errno
import os
from collections.abc import Callable

from caisson_guest.system import linux


def sync_file(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # As in /proc, where there is nothing to sync.
        if error.errno != errno.EINVAL:
            raise


def sync_path(path: str) -> None:
    """For a folder or a regular file."""
    _sync(path, sync_file)


def sync_parent(path: str) -> None:
    sync_path(os.path.dirname(path))


def sync_file_system(folder: str) -> None:
    _sync(folder, linux.syncfs)


def _sync(path: str, sync: Callable[[int], None]) -> None:
    # A user may be allowed to change what it may not read.
    with linux.thread_capabilities(linux.CAP_DAC_READ_SEARCH):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
