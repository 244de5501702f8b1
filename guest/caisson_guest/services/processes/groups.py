"""A process group for a command, which the command does not lead.

A leader cannot start a session, so setsid(1) would fork and leave its work behind. A group is
named after the process that made it, and lasts as long as any member, even one that has ended.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from caisson_guest.model import errors

# CLONE_VM, CLONE_FS, CLONE_FILES and CLONE_VFORK: nothing is copied. With no signal for its end,
# only a wait with __WALL sees the child.
_FLAGS = 0x100 | 0x200 | 0x400 | 0x4000
_WALL = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)
_stack = ctypes.create_string_buffer(4096)
_stack_top = ctypes.c_void_p(ctypes.addressof(_stack) + len(_stack))


@contextmanager
def new_group() -> Iterator[int]:
    """Gives the id of a group that a child spawned in the block can join."""
    leader = _libc.clone(_libc.setpgrp, _stack_top, _FLAGS, None)
    if leader < 0:
        raise errors.from_os_error(OSError(ctypes.get_errno(), ""), "start a process")
    try:
        yield leader
    finally:
        os.waitpid(leader, _WALL)
