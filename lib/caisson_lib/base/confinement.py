"""Takes a root process's privilege away for good, before it reads hostile bytes.

It then has no files at all, so it must have imported every module that it will use.
"""

import errno
import os
import resource
import signal
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pyseccomp

from caisson_lib.base.libc import checked, empty_bounding_set, hide_memory, libc

# A system call's name, or that and conditions on its arguments, all of which must hold.
Syscall = str | tuple[str, *tuple[pyseccomp.Arg, ...]]

# Above those of VMs, and below 2**31 with the highest pid that Linux gives.
_FIRST_UID = 2_100_000_000
_PR_SET_PDEATHSIG = 1

# What CPython needs to compute, and to use the descriptors that it has.
INTERPRETER: tuple[Syscall, ...] = (
    *("brk", "madvise", "mmap", "mprotect", "mremap", "munmap"),
    *("close", "read", "readv", "write", "writev"),
    *("clock_gettime", "clock_nanosleep", "gettimeofday", "futex", "sched_yield"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "restart_syscall"),
    *("exit", "exit_group", "getpid", "getrandom", "gettid", "uname"),
)


def confine(scratch: Path, syscalls: Iterable[Syscall]) -> None:
    """Call it with one thread. `scratch` is any writable folder. The parent's end is then ours."""
    parent = os.getppid()
    empty_root(scratch)
    drop_root(_FIRST_UID + os.getpid())
    # A change of user clears this, so it comes after.
    checked(libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0), "prctl")
    if os.getppid() != parent:
        os._exit(1)
    allow_only(syscalls)


def empty_root(scratch: Path) -> None:
    """Nothing can be made in a folder that has been removed."""
    folder = tempfile.mkdtemp(prefix=".empty-", dir=scratch)
    os.chdir(folder)
    os.rmdir(folder)
    os.chroot(".")


def drop_root(uid: int) -> None:
    empty_bounding_set()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    hide_memory()


def allow_only(syscalls: Iterable[Syscall]) -> None:
    """Any other fails with EPERM. It sets no_new_privs too."""
    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    for syscall in syscalls:
        rules.add_rule(pyseccomp.ALLOW, *((syscall,) if isinstance(syscall, str) else syscall))
    rules.load()
