"""A closed network namespace. Everything here blocks.

A bind mount keeps it alive until a VM runs in it, and the VM from then on. A mount for each VM
would slow every start: each jailer copies the mount table, and systemd reads it at each change.
"""

import ctypes
import errno
import os
import secrets
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.guest_network import CLONE_NEWNET, inside
from caisson_lib.base.libc import checked, libc
from caisson_netgw.namespaces.bandwidth import limit_bandwidth
from caisson_netgw.namespaces.firewall import load_rules
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.namespaces.tap import configure_link, give_tap
from caisson_netgw.namespaces.vm_process import opened, path_of
from caisson_proto.netgw.v1.record_pb2 import VmProcess

_OWN = "/proc/thread-self/ns/net"
_MS_BIND = 0x1000
_MNT_DETACH = 2


@dataclass(frozen=True)
class Namespace:
    pin: Path
    listeners: Listeners
    process: VmProcess | None = None

    @property
    def path(self) -> Path:
        return path_of(self.process) if self.process else self.pin

    @classmethod
    def make(cls, folder: Path, mib_per_second: int) -> "Namespace":
        path = folder / secrets.token_hex(8)
        path.touch(0o600)
        try:
            # Entering the thread's own namespace brings it back there when the block ends.
            with inside(_OWN):
                checked(libc.unshare(CLONE_NEWNET), "unshare")
                checked(libc.mount(_OWN.encode(), bytes(path), None, _MS_BIND, None), "mount")
                configure_link()
                load_rules()
                limit_bandwidth(mib_per_second)
                return cls(path, Listeners.open())
        except BaseException:
            unpin(path)
            raise

    @classmethod
    def adopt(cls, pin: Path, process: VmProcess | None, mib_per_second: int) -> "Namespace | None":
        """None if it ended with its process."""
        with opened(process) if process else nullcontext(pin) as path:
            if not path:
                return None
            with inside(path):
                limit_bandwidth(mib_per_second)
                # The last netgw's proxies hold the ports until the kernel has killed them.
                for _ in range(100):
                    with suppress(OSError):
                        return cls(pin, Listeners.open(), process)
                    time.sleep(0.05)
                return cls(pin, Listeners.open(), process)

    def give_tap(self, uid: int) -> None:
        with inside(self.path):
            give_tap(uid)

    def remove(self) -> None:
        self.listeners.close()
        unpin(self.pin)


def is_pinned(path: Path) -> bool:
    return path.exists() and path.stat().st_dev == os.stat(_OWN).st_dev


def unpin(path: Path) -> None:
    """The kernel frees the namespace once no process or socket is left in it."""
    result = libc.umount2(bytes(path), _MNT_DETACH)
    if result and ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        checked(result, "umount")
    path.unlink(missing_ok=True)
