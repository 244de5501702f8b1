"""Writes drives out as they are written, so that one VM's writes do not hold up another's flush.

Left to itself the kernel lets gigabytes gather and then fills the disk's queue with them. A flush
waits for that queue, and for all that is in the disk's own cache, whoever wrote it.
"""

import ctypes
import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.libc import libc

SMALL_BATCH_BYTES = 2 << 20
# For this long after a flush, a VM is expected to flush again.
FLUSHING_SECONDS = 10
# For this long after a batch, a drive is expected to fill another.
WRITING_SECONDS = 2
# SYNC_FILE_RANGE_WAIT_BEFORE and SYNC_FILE_RANGE_WRITE.
_WAIT_THEN_START = 0x3
_WHOLE_FILE = (ctypes.c_int64(0), ctypes.c_int64(0))


class HostDisk:
    """What the drives of all VMs share. A VM is known by its uid."""

    def __init__(self, max_dirty_bytes: int) -> None:
        # One batch gathers while the one before it is written.
        self.batch_bytes = max_dirty_bytes // 2
        self.turn = threading.Lock()
        # The uid and the time of the last flush, and the time of the last by any other VM.
        self._flushes = (-1, -math.inf, -math.inf)

    def note_flush(self, uid: int) -> None:
        last_uid, last, other = self._flushes
        self._flushes = (uid, time.monotonic(), other if uid == last_uid else last)

    def has_another_flushing(self, uid: int) -> bool:
        last_uid, last, other = self._flushes
        return time.monotonic() - (other if uid == last_uid else last) < FLUSHING_SECONDS


class Writeback:
    """Of one drive. Its waits hold up only that drive's writes."""

    def __init__(self, path: Path, disk: HostDisk) -> None:
        # A failure to write is reported once to each open file, and the guest's flush must get it.
        self._file = path.open("rb", 0)
        self._disk = disk
        self._gathered = 0
        self._last_batch = -math.inf

    def note_flush(self, uid: int) -> None:
        self._gathered = 0
        self._disk.note_flush(uid)

    def note_write(self, uid: int, length: int) -> None:
        disk = self._disk
        self._gathered += length
        if not disk.batch_bytes or self._gathered < min(SMALL_BATCH_BYTES, disk.batch_bytes):
            return
        keeps_writing = time.monotonic() - self._last_batch < WRITING_SECONDS
        if keeps_writing and disk.has_another_flushing(uid):
            # So that flush finds one small batch ahead of it, however many drives write.
            with disk.turn, suppress(OSError):
                os.fdatasync(self._file.fileno())
        elif self._gathered >= disk.batch_bytes:
            libc.sync_file_range(self._file.fileno(), *_WHOLE_FILE, _WAIT_THEN_START)
        else:
            return
        self._gathered, self._last_batch = 0, time.monotonic()
