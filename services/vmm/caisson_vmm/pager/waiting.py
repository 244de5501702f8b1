"""Reads from the chunk cache for one request, and waits for a chunk that is not there."""

import errno
import os
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_vmm.host import served

# Of one VMM, whose own threads make far fewer. Each costs the pager a thread and a slot.
MAX_WAITS = 256
_POLL_SECONDS = 0.25
# PF_EXITING and PF_KTHREAD.
_EXITING_OR_KERNEL = 0x4 | 0x200000


def is_waiting(stat: bytes) -> bool:
    """From a thread's /proc/PID/stat: whether it would notice that its request had failed.

    A killed process cannot exit before it has its answers. KVM's own threads fetch pages for a
    guest that will ask again, and the end of a VM waits for them too.
    """
    fields = stat.rpartition(b")")[2].split()
    flags, pending = int(fields[6]), int(fields[28])
    return not flags & _EXITING_OR_KERNEL and not pending >> signal.SIGKILL - 1 & 1


class WaitLimit:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: Counter[int] = Counter()

    @contextmanager
    def wait_of(self, uid: int) -> Iterator[None]:
        """A refusal harms no other VM: one that needs the same page asks for it again."""
        with self._lock:
            if uid and self._waits[uid] >= MAX_WAITS:
                raise OSError(errno.EIO, "too many of its requests wait")
            self._waits[uid] += 1
        try:
            yield
        finally:
            with self._lock:
                self._waits -= Counter([uid])


@dataclass
class Requester:
    cache: str
    limit: WaitLimit
    file_id: int
    uid: int
    pid: int

    def read_chunk(self, name: bytes, into: memoryview, offset: int) -> None:
        if self._read(name, into, offset):
            return
        with self.limit.wait_of(self.uid):
            while True:
                self._ask_vmm(name)
                if self._read(name, into, offset):
                    return
                self._check()
                time.sleep(_POLL_SECONDS)

    def _read(self, name: bytes, into: memoryview, offset: int) -> bool:
        try:
            chunk = os.open(f"{self.cache}/{name.hex()}", os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            if os.preadv(chunk, [into], offset) != len(into):
                raise OSError(errno.EIO, f"chunk {name.hex()} is too short")
        finally:
            os.close(chunk)
        return True

    def _ask_vmm(self, name: bytes) -> None:
        """It hangs up once it has the chunk. Until then it knows that the guest waits."""
        with suppress(ConnectionError, FileNotFoundError), socket.socket(socket.AF_UNIX) as vmm:
            vmm.connect(served.SOCKET)
            vmm.sendall(f"{self.file_id} {self.uid} {name.hex()}\n".encode())
            vmm.settimeout(_POLL_SECONDS)
            while True:
                try:
                    vmm.recv(1)
                    return
                except TimeoutError:
                    self._check()

    def _check(self) -> None:
        try:
            os.stat(f"{served.SERVED}/{self.file_id}/{served.DATA}")
            # A thread of another pid namespace has no number here.
            if not self.pid or is_waiting(Path(f"/proc/{self.pid}/stat").read_bytes()):
                return
        except (FileNotFoundError, ProcessLookupError):
            pass
        raise InterruptedError(errno.EINTR, "nobody waits for the answer")
