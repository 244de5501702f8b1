"""The processes of an installation, on record so that they can be found after any crash."""

import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home

SERVICES = ("api", "scheduler", "vmm", "netgw", "vault")
SUPERVISOR = "supervisor"
POSTGRES = "postgres"
# Each group may still need those after it: netgw hands the vault its last audit records.
_STOP_ORDER = (("api", "scheduler"), ("vmm", "netgw"), ("vault",), (POSTGRES,))
_STOP_SECONDS = 30.0


def _start_time(pid: int) -> str | None:
    """With the pid, this names a process for good. None once it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # A process shows as a zombie as soon as its first thread ends; others may still hold its files.
    return None if state == b"Z" and fields[16] == b"1" else fields[18].decode()


def record_self(home: Home, name: str) -> None:
    line = f"{os.getpid()} {_start_time(os.getpid())}\n"
    write_atomically(home.runtime / f"{name}.pid", line.encode(), durable=False)


def find(home: Home, name: str) -> int | None:
    try:
        pid, started = (home.runtime / f"{name}.pid").read_text().split()
    except FileNotFoundError:
        return None
    return int(pid) if _start_time(int(pid)) == started else None


@contextmanager
def _handle(home: Home, name: str) -> Iterator[int | None]:
    """A pidfd, so that a signal cannot reach another process that has since got the pid."""
    handle = None
    if pid := find(home, name):
        with suppress(ProcessLookupError):
            handle = os.pidfd_open(pid)
    try:
        yield handle if find(home, name) == pid else None
    finally:
        if handle is not None:
            os.close(handle)


def _ends_within(handle: int, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(handle, select.POLLIN)
    return bool(poller.poll(None if seconds is None else max(seconds, 0) * 1000))


def _signal(handle: int, number: int) -> None:
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(handle, number)


def stop(home: Home, *names: str) -> None:
    """Asks each to stop, kills any that takes too long, and returns once all have ended."""
    with ExitStack() as stack:
        handles = []
        for name in names:
            if (handle := stack.enter_context(_handle(home, name))) is not None:
                # On SIGTERM, PostgreSQL would wait for its clients.
                _signal(handle, signal.SIGINT if name == POSTGRES else signal.SIGTERM)
                handles.append(handle)
        deadline = time.monotonic() + _STOP_SECONDS * (
            len(_STOP_ORDER) if SUPERVISOR in names else 1
        )
        for handle in handles:
            if not _ends_within(handle, deadline - time.monotonic()):
                _signal(handle, signal.SIGKILL)
                _ends_within(handle, None)


def stop_services(home: Home) -> None:
    for group in _STOP_ORDER:
        stop(home, *group)
