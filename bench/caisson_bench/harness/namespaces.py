"""Network namespaces with no name and no route out, which end with the process that made them."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.guest_network import CLONE_NEWNET, inside

_CURRENT = "/proc/thread-self/ns/net"


@dataclass(frozen=True)
class Namespace:
    path: Path

    def entered(self) -> AbstractContextManager[None]:
        """Sockets, threads and processes that are made in the block stay in the namespace."""
        return inside(self.path)

    def run(self, *command: str, script: str = "") -> str:
        with self.entered():
            done = subprocess.run(command, input=script, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", script="\n".join(lines))

    def tc(self, *lines: str) -> None:
        self.run("tc", "-batch", "-", script="\n".join(lines))

    def sysctl(self, name: str, value: int) -> None:
        """Sets a file under /proc/sys/net, of which each namespace has its own."""
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def connect(self, device: str, peer: "Namespace", peer_device: str) -> None:
        """Joins two namespaces with a veth pair, which has no addresses yet."""
        self.ip(
            f"link add name {device} type veth peer name {peer_device} netns {peer.path}",
            f"link set dev {device} up",
        )
        peer.ip(f"link set dev {peer_device} up")


@contextmanager
def new_namespace() -> Iterator[Namespace]:
    with inside(_CURRENT):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Cannot make a network namespace. Run as root.")
        descriptor = os.open(_CURRENT, os.O_RDONLY)
    try:
        namespace = Namespace(Path(f"/proc/{os.getpid()}/fd/{descriptor}"))
        namespace.ip("link set dev lo up")
        yield namespace
    finally:
        os.close(descriptor)
