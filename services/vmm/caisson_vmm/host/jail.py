"""One VMM process, in its own cgroups and network namespace, with a bounded log.

The driver completes the jail: it has the process change to `uid`, an empty root and seccomp.
The process is no part of the vmm's session, so it outlives the vmm, which then adopts it.
"""

import asyncio
import os
import secrets
import signal
import socket
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from caisson_lib.base.guest_network import inside
from caisson_vmm.host.cgroups import remove_cgroups
from caisson_vmm.host.delegation import members
from caisson_vmm.host.spawn import spawn

# Above what accounts, subordinate ids and systemd's containers use. The range is so wide that
# installations can draw from it without agreeing.
_UIDS = range(1_900_000_000, 2_100_000_000)
_LOG_BYTES = 16384
_PIPE_BYTES = 65536


def fresh_uid(taken: Container[int]) -> int:
    while (uid := secrets.choice(_UIDS)) in taken:
        pass
    return uid


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Another name for a Unix socket, within the 107 bytes that an address can hold."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Jail:
    def __init__(
        self,
        folder: Path,
        uid: int,
        cgroups: Sequence[Path],
        namespace: str,
        pager_device: int | None = None,
    ) -> None:
        # For a driver that must mount the served files in the process's root.
        self.pager_device = pager_device
        self.folder = folder
        self.uid = uid
        self.cgroups = cgroups
        self.namespace = namespace
        self.pid = 0
        self.ended = asyncio.Event()
        self._is_child = False
        self._pidfd: int | None = None
        self._console: int | None = None
        # The namespace's path lasts only until netgw has handed it over to the process.
        self._network: int | None = None
        self._log = b""

    def spawn(self, argv: Sequence[str | Path], pass_fds: Sequence[int] = ()) -> None:
        """Starts the process, in `folder`. It must not fork into the background."""
        os.mkfifo(self.folder / "console", 0o600)
        console = self._open_console()
        with inside(self.namespace):
            self._network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            self._watch(spawn(argv, self.folder, console, pass_fds, self.cgroups))
        self._is_child = True
        (self.folder / "pid").write_text(str(self.pid))

    def adopt(self) -> bool:
        """Takes over the process that an earlier vmm started, if it still runs."""
        with suppress(FileNotFoundError, ProcessLookupError, ValueError):
            pid = int((self.folder / "pid").read_text())
            if pid in members(self.cgroups[0]):
                self._network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
                self._open_console()
                self._watch(pid)
                return True
        self.ended.set()
        return False

    def socket(self) -> socket.socket:
        """A non-blocking TCP socket in the sandbox's namespace."""
        held = self._network
        with inside(self.namespace if held is None else f"/proc/self/fd/{held}"):
            return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def read_log(self) -> str:
        """The last of the VMM's and the guest's console output, made printable.

        The output goes to a pipe, which bounds it. Call this regularly, to make room there.
        """
        if self._console is not None:
            with suppress(BlockingIOError):
                self._log = (self._log + os.read(self._console, _PIPE_BYTES))[-_LOG_BYTES:]
        lines = self._log.decode(errors="replace").splitlines()
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines).strip()

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, how)

    async def destroy(self) -> None:
        self.kill()
        await remove_cgroups(self.cgroups)
        if self._pidfd is not None:
            await self.ended.wait()
        self.release()

    def release(self) -> None:
        """Lets go of the process without ending it."""
        self._unwatch()
        for descriptor in (self._console, self._network):
            if descriptor is not None:
                os.close(descriptor)
        self._console = self._network = None

    def _open_console(self) -> int:
        # Open for reading too, so that the VMM neither blocks nor gets SIGPIPE while no vmm runs.
        self._console = os.open(self.folder / "console", os.O_RDWR | os.O_NONBLOCK)
        return self._console

    def _watch(self, pid: int) -> None:
        self.pid = pid
        self._pidfd = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_exit)

    def _unwatch(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None

    def _on_exit(self) -> None:
        self._unwatch()
        if self._is_child:
            with suppress(ChildProcessError):
                os.waitpid(self.pid, os.WNOHANG)
        self.ended.set()
