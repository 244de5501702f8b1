"""A closed network namespace, kept alive by a bind mount. Everything here blocks."""

import ctypes
import errno
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.link import CLONE_NEWNET, inside
from caisson_netgw.network.firewall import load_rules
from caisson_netgw.network.listeners import Listeners
from caisson_netgw.network.tap import configure_link, give_tap

_OWN = "/proc/thread-self/ns/net"
_MS_BIND = 0x1000
_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, call: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


@dataclass(frozen=True)
class Namespace:
    path: Path
    listeners: Listeners

    @classmethod
    def make(cls, folder: Path) -> "Namespace":
        path = folder / secrets.token_hex(8)
        path.touch(0o600)
        try:
            # Entering the thread's own namespace brings it back there when the block ends.
            with inside(_OWN):
                _check(_libc.unshare(CLONE_NEWNET), "unshare")
                _check(_libc.mount(_OWN.encode(), bytes(path), None, _MS_BIND, None), "mount")
                configure_link()
                load_rules()
                return cls(path, Listeners.open())
        except BaseException:
            unpin(path)
            raise

    @classmethod
    def adopt(cls, path: Path) -> "Namespace":
        with inside(path):
            return cls(path, Listeners.open())

    def give_tap(self, uid: int) -> None:
        with inside(self.path):
            give_tap(uid)

    def remove(self) -> None:
        self.listeners.close()
        unpin(self.path)


def is_pinned(path: Path) -> bool:
    return path.exists() and path.stat().st_dev == os.stat(_OWN).st_dev


def unpin(path: Path) -> None:
    """The kernel frees the namespace once no process or socket is left in it."""
    result = _libc.umount2(bytes(path), _MNT_DETACH)
    if result and ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        _check(result, "umount")
    path.unlink(missing_ok=True)
