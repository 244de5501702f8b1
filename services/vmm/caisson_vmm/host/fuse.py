"""A FUSE connection whose mount is in no mount table, and lasts while any process holds it."""

import ctypes
import os
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import NamedTuple

# Where the pager and its holder have a `Connection`.
DEVICE, MOUNT, JOURNAL = 3, 4, 5

# System calls that glibc wraps only from 2.36 on, and their flags.
_FSOPEN, _FSCONFIG, _FSMOUNT, _PIDFD_GETFD = 430, 431, 432, 438
_CLOEXEC = 1
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_NOSUID_NODEV_NOEXEC_NOATIME = 0x1E
# The library's name changed in 3.17, and what we use of it did not.
_LIBRARIES = ("libfuse3.so.4", "libfuse3.so.3")

_libc = ctypes.CDLL(None, use_errno=True)


class Connection(NamedTuple):
    device: int
    mount: int
    # A file in memory, with the requests that a pager has read and not answered.
    journal: int

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)


@cache
def library_name() -> str:
    for name in _LIBRARIES:
        with suppress(OSError):
            ctypes.CDLL(name)
            return name
    raise OSError("libfuse 3 is missing")


def mount_options(device: int) -> dict[str, str]:
    """With these, a further mount of a connection shows the same files, from Linux 5.15 on."""
    return {"fd": str(device), "rootmode": "40000", "user_id": "0", "group_id": "0"}


def connect() -> Connection:
    with ExitStack() as stack, ExitStack() as undo:
        device = os.open("/dev/fuse", os.O_RDWR)
        undo.callback(os.close, device)
        context = _call("fsopen", _FSOPEN, b"fuse", _CLOEXEC)
        stack.callback(os.close, context)
        for name, value in {"source": "caisson", **mount_options(device)}.items():
            _call("fsconfig", _FSCONFIG, context, _SET_STRING, name.encode(), value.encode(), 0)
        _call("fsconfig", _FSCONFIG, context, _SET_FLAG, b"allow_other", None, 0)
        _call("fsconfig", _FSCONFIG, context, _CREATE, None, None, 0)
        mount = _call("fsmount", _FSMOUNT, context, _CLOEXEC, _NOSUID_NODEV_NOEXEC_NOATIME)
        undo.callback(os.close, mount)
        connection = Connection(device, mount, os.memfd_create("caisson-pager"))
        undo.pop_all()
    return connection


def try_fuse() -> None:
    """Raises OSError unless this host has all that the pager needs."""
    library_name()
    with closing(connect()) as connection, ExitStack() as stack:
        stack.callback(os.close, pidfd := os.pidfd_open(os.getpid()))
        os.close(_call("pidfd_getfd", _PIDFD_GETFD, pidfd, connection.device, 0))


def connection_of(pidfd: int) -> Connection:
    """That of a pager or a holder."""
    with ExitStack() as undo:
        copies = []
        for number in (DEVICE, MOUNT, JOURNAL):
            copies.append(_call("pidfd_getfd", _PIDFD_GETFD, pidfd, number, 0))
            undo.callback(os.close, copies[-1])
        undo.pop_all()
    return Connection(*copies)


def _call(name: str, number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(_libc.syscall(ctypes.c_long(number), *words))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
