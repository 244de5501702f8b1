"""Calls to the C library that Python lacks."""

import ctypes
import errno
import os

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_THP_DISABLE = 4, 24, 41
libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def empty_bounding_set() -> None:
    capability = 0
    while not libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0):
        capability += 1
    if ctypes.get_errno() != errno.EINVAL:  # Which follows the kernel's last capability.
        checked(-1, "dropping capabilities, which takes CAP_SETPCAP")


def disable_huge_pages() -> None:
    """The transparent ones, for this process and for those that it starts from now on."""
    checked(libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0), "prctl")


def hide_memory() -> None:
    """From other processes of the same user. A change of user undoes it."""
    checked(libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "prctl")
