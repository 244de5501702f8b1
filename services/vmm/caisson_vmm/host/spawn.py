"""Starts a process that is in its cgroups before it runs its program.

A move into a v2 cgroup waits for an RCU grace period, while a process that is born there does not.
Python cannot ask for that (CLONE_INTO_CGROUP), but glibc's posix_spawn can, from 2.39 on.
"""

import ctypes
import errno
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from caisson_vmm.host.delegation import unified

_libc = ctypes.CDLL(None)
CAN_START_IN_CGROUP = hasattr(_libc, "posix_spawnattr_setcgroup_np")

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
) -> int:
    """Gives the pid of a child that has a session of its own, no input and no environment."""
    if CAN_START_IN_CGROUP and cgroups and unified():
        try:
            return _posix_spawn(_launcher(argv, []), folder, output, pass_fds, cgroups[0])
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    return _posix_spawn(_launcher(argv, cgroups), folder, output, pass_fds, None)


def _launcher(argv: Sequence[str | Path], to_join: Sequence[Path]) -> list[str | Path]:
    # Moving one thread spares v1 the wait.
    entrance = "cgroup.procs" if unified() else "tasks"
    steps = [f"echo 0 > {shlex.quote(str(cgroup / entrance))}" for cgroup in to_join]
    steps += ["echo 500 > /proc/self/oom_score_adj", "ulimit -c 0", 'exec "$@"']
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
        _keep_only(actions, pass_fds)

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


def _keep_only(actions: object, descriptors: Sequence[int]) -> None:
    """Closes all others above 2, in steps that do not depend on how many are open."""
    moves = list(enumerate(sorted(set(descriptors)), start=3))
    for low, own in moves:
        _call("posix_spawn_file_actions_adddup2", actions, own, low)
    _call("posix_spawn_file_actions_addclosefrom_np", actions, 3 + len(moves))
    for low, own in reversed(moves):
        if low != own:
            _call("posix_spawn_file_actions_adddup2", actions, low, own)
            _call("posix_spawn_file_actions_addclose", actions, low)
