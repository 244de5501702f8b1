"""Starts a process that is in its cgroups before it runs its program.

A move into a v2 cgroup waits for an RCU grace period, while a process that is born there does not.
Python cannot ask for that (CLONE_INTO_CGROUP), but glibc's posix_spawn can, from 2.39 on.
"""

import ctypes
import errno
import fcntl
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from caisson_vmm.host.delegation import unified

_libc = ctypes.CDLL(None)
CAN_START_IN_CGROUP = hasattr(_libc, "posix_spawnattr_setcgroup_np")
FIRST_PASSED = 3

# From spawn.h.
_SETSIGDEF, _SETSID, _SETCGROUP = 0x04, 0x80, 0x100
# Enough for any of posix_spawnattr_t, posix_spawn_file_actions_t and sigset_t.
_Opaque = ctypes.c_uint64 * 64
# The kernel is older than 5.7, or a seccomp filter hides clone3.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.E2BIG, errno.EINVAL)


def spawn(
    argv: Sequence[str | Path],
    folder: Path,
    output: int,
    pass_fds: Sequence[int],
    cgroups: Sequence[Path],
    oom_score: int = 500,
) -> int:
    """Gives the pid of a child that has a session of its own, no input and no environment.

    It has `pass_fds` in their order, from `FIRST_PASSED` on.
    """
    if CAN_START_IN_CGROUP and cgroups and unified():
        try:
            launcher = _launcher(argv, [], oom_score)
            return _posix_spawn(launcher, folder, output, pass_fds, cgroups[0])
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return _posix_spawn(_launcher(argv, cgroups, oom_score), folder, output, pass_fds, None)


def _launcher(
    argv: Sequence[str | Path], to_join: Sequence[Path], oom_score: int
) -> list[str | Path]:
    # Moving one thread spares v1 the wait.
    entrance = "cgroup.procs" if unified() else "tasks"
    steps = [f"echo 0 > {shlex.quote(str(cgroup / entrance))}" for cgroup in to_join]
    steps += [f"echo {oom_score} > /proc/self/oom_score_adj"] if oom_score else []
    steps += ["ulimit -c 0", 'exec "$@"']
    return ["/bin/sh", "-c", " && ".join(steps), "caisson-jail", *argv]


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_libc, function)(*arguments):
        raise OSError(code, f"{function}: {os.strerror(code)}")


def _posix_spawn(
    argv: Sequence[str | Path],
    folder: Path,
    output: int,
    pass_fds: Sequence[int],
    cgroup: Path | None,
) -> int:
    actions, attributes, signals, pid = _Opaque(), _Opaque(), _Opaque(), ctypes.c_int()
    with ExitStack() as stack:
        _call("posix_spawn_file_actions_init", actions)
        stack.callback(_libc.posix_spawn_file_actions_destroy, actions)
        _call("posix_spawn_file_actions_addchdir_np", actions, bytes(folder))
        for source, target in ((output, 1), (output, 2)):
            _call("posix_spawn_file_actions_adddup2", actions, source, target)
        _call("posix_spawn_file_actions_addopen", actions, 0, b"/dev/null", os.O_RDONLY, 0)
        end = FIRST_PASSED + len(pass_fds)
        for target, own in enumerate(pass_fds, FIRST_PASSED):
            # A copy, so that no move overwrites the source of a later one.
            stack.callback(os.close, copy := fcntl.fcntl(own, fcntl.F_DUPFD_CLOEXEC, end))
            _call("posix_spawn_file_actions_adddup2", actions, copy, target)
        _call("posix_spawn_file_actions_addclosefrom_np", actions, end)

        _call("posix_spawnattr_init", attributes)
        stack.callback(_libc.posix_spawnattr_destroy, attributes)
        _call("sigfillset", signals)
        _call("posix_spawnattr_setsigdefault", attributes, signals)
        flags = _SETSID | _SETSIGDEF
        if cgroup:
            handle = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            _call("posix_spawnattr_setcgroup_np", attributes, handle)
            flags |= _SETCGROUP
        _call("posix_spawnattr_setflags", attributes, ctypes.c_short(flags))

        words = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv))
        empty = (ctypes.c_char_p * 1)()
        _call("posix_spawn", ctypes.byref(pid), words[0], actions, attributes, words, empty)
    return pid.value
