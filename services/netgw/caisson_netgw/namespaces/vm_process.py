"""The process that keeps a namespace alive once its mount is gone: the sandbox's VM."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from caisson_proto.netgw.v1.record_pb2 import VmProcess

_UNREACHABLE = (FileNotFoundError, ProcessLookupError, PermissionError)


def path_of(process: VmProcess) -> Path:
    return Path(f"/proc/{process.pid}/ns/net")


def _start_time(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def identify(pid: int, namespace: Path) -> VmProcess | None:
    """None unless that process can be seen from here, and is in the namespace."""
    with suppress(*_UNREACHABLE):
        process = VmProcess(pid=pid, start_time=_start_time(pid), inode=namespace.stat().st_ino)
        if is_alive(process):
            return process
    return None


@contextmanager
def opened(process: VmProcess) -> Iterator[Path | None]:
    """A path to the namespace for the block, or None if the process has ended.

    Both pids and inodes are used again, so it is checked only after it has been opened.
    """
    with ExitStack() as stack:
        path = None
        with suppress(*_UNREACHABLE):
            descriptor = stack.enter_context(path_of(process).open("rb", 0)).fileno()
            found = (os.fstat(descriptor).st_ino, _start_time(process.pid))
            if found == (process.inode, process.start_time):
                path = Path(f"/proc/self/fd/{descriptor}")
        yield path


def is_alive(process: VmProcess) -> bool:
    with opened(process) as path:
        return path is not None
