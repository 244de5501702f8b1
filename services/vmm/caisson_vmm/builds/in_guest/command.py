"""Becomes a step's command. It has mount and pid namespaces of its own, so nothing outlives it."""

import ctypes
import os
import signal
import warnings  # noqa: F401  (os.execvpe imports it, too late)

from . import StepError, accounts

_MOUNTS = (
    ("proc", "/proc", ""),
    ("sysfs", "/sys", ""),
    ("devtmpfs", "/dev", ""),
    ("devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", "mode=1777"),
)
_libc = ctypes.CDLL(None, use_errno=True)


def run(argv: list[str], env: dict[str, str], user: str, workdir: str) -> None:
    account = accounts.find(user)
    for kind, path, options in _MOUNTS:
        os.makedirs(path, exist_ok=True)
        if _libc.mount(kind.encode(), path.encode(), kind.encode(), 0, options.encode()):
            raise StepError(f"Cannot mount {path}: {os.strerror(ctypes.get_errno())}.")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.fchown(stream, account.uid, account.gid)  # For /dev/stdout.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.chdir(workdir or (account.home if user and os.path.isdir(account.home) else "/"))
    os.setgroups([account.gid, *account.groups])
    os.setgid(account.gid)
    os.setuid(account.uid)
    # Our own environment has the gateway's roots, and the placeholders of secrets.
    own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    try:
        os.execvpe(argv[0], argv, os.environ | own | env)
    except OSError as error:
        raise StepError(f"Cannot run {argv[0]}: {error.strerror}.") from None
