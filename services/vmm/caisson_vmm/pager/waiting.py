"""Reads from the chunk cache for one request, and waits for a chunk that is not there."""

import errno
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_vmm.host import served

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


@dataclass
class Requester:
    cache: str
    file_id: int
    uid: int
    pid: int

    def read_chunk(self, name: bytes, into: memoryview, offset: int) -> None:
        while not self._read(name, into, offset):
            self._ask_vmm(name)
            if not self._is_cached(name):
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

    def _is_cached(self, name: bytes) -> bool:
        return os.path.exists(f"{self.cache}/{name.hex()}")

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
