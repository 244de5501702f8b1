"""The link between a guest and its namespace. Every sandbox has the same one, so snapshots move."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TAP = "tap0"
GATEWAY_MAC = "02:ca:15:50:00:01"
GUEST_MAC = "02:ca:15:50:00:02"
GATEWAY_ADDRESS = "169.254.100.1"
GUEST_ADDRESS = "169.254.100.2"
PREFIX_LENGTH = 30
AGENT_PORT = 49982

CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")


@contextmanager
def inside(namespace: Path | str) -> Iterator[None]:
    """Moves this thread into a network namespace. Sockets made in the block stay there.

    Never await in the block: other tasks would run in the namespace too.
    """
    with open("/proc/thread-self/ns/net", "rb", 0) as own, open(namespace, "rb", 0) as target:
        _setns(target.fileno())
        try:
            yield
        finally:
            _setns(own.fileno())
