"""Becomes a container's process. Run in a new mount namespace, with a plan as JSON.

Its root is empty but for what the plan mounts, so a path that a manifest forgot is not there.
"""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 1 << 5, 1 << 12, 1 << 14
_PROPAGATION = {"None": 1 << 18, "HostToContainer": 1 << 19, "Bidirectional": 1 << 20}
_PIVOT_ROOT, _DETACH, _DEATH_SIGNAL, _NO_NEW_PRIVILEGES = 155, 2, 1, 38
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))


def _mount(source, target, flags, kind=None, options=None):
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, options), target)


def _bind(source, target, read_only, propagation):
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        target.mkdir() if os.path.isdir(source) else target.touch()
    _mount(source, target, _BIND | _RECURSIVE)
    _mount("none", target, _PROPAGATION[propagation] | _RECURSIVE)
    if read_only:
        _mount("none", target, _BIND | _REMOUNT | _READ_ONLY)


def main(plan):
    root = Path(plan["root"])
    os.umask(0o022)
    _mount("root", root, 0, b"tmpfs", b"mode=755")
    for folder in ("old", "proc", "tmp"):
        (root / folder).mkdir()
    _mount("proc", root / "proc", 0, b"proc")
    for target, (source, *how) in sorted(plan["mounts"].items()):
        _bind(source, root / target.lstrip("/"), *how)
    _check(_libc.syscall(_PIVOT_ROOT, bytes(root), bytes(root / "old")), "pivot_root")
    # Or unmounting the old root would unmount the node's too.
    _mount("none", "/old", _PROPAGATION["None"] | _RECURSIVE)
    _check(_libc.umount2(b"/old", _DETACH), "/old")
    os.chdir("/")
    if plan["read_only"]:
        _mount("none", "/", _BIND | _REMOUNT | _READ_ONLY)
    if plan["no_new_privileges"]:
        _check(_libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    os.setgroups(plan["groups"])
    os.setgid(plan["gid"])
    os.setuid(plan["uid"])
    # A change of user forgets what `unshare --kill-child` asked for.
    if os.getpid() == 1:
        _check(_libc.prctl(_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0), "prctl")
    os.execvpe(plan["command"][0], plan["command"], plan["env"])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
