"""Keeps a pager running, on the connection that running VMs already have.

If the connection's last descriptor closed, their reads would fail. So a `sleep` holds it too, in a
cgroup beside the VMs', where it outlives the services as they do.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.descriptors import readable
from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home
from caisson_vmm.host import fuse, served
from caisson_vmm.host.cgroups import remove_cgroups
from caisson_vmm.host.delegation import members, parent_cgroups
from caisson_vmm.host.spawn import spawn

log = logging.getLogger(__name__)

_CGROUPS = "cgroups"
_LOG = "log"
_HOLDER = ("sleep", "infinity")
_RESTART_SECONDS = 0.1


def cgroups_of(home: Home) -> list[Path]:
    """Those that the last vmm gave its pager."""
    with suppress(FileNotFoundError):
        lines = (home.state("vmm") / served.PAGER / _CGROUPS).read_bytes().splitlines()
        return [Path(os.fsdecode(line)) for line in lines]
    return []


class Pager:
    def __init__(self, home: Home, cache: Path, max_dirty_bytes: int) -> None:
        """Raises OSError on a host without FUSE."""
        fuse.library_name()
        self._state = home.state("vmm")
        self._argv = (sys.executable, "-P", "-m", "caisson_vmm.pager", cache, str(max_dirty_bytes))
        (self._state / served.PAGER).mkdir(0o700, parents=True, exist_ok=True)
        self.may_stop = False
        self.cgroups = cgroups_of(home)
        self._earlier: list[int] = []
        for pid in members(self.cgroups[0]) if self.cgroups else ():
            with suppress(ProcessLookupError):
                self._earlier.append(os.pidfd_open(pid))
        inherited = self._inherited()
        # Any VM that still runs has then lost its files.
        self.is_new = not inherited
        self.connection = inherited or fuse.connect()
        if not self._earlier:
            self.cgroups = [parent / f"caisson-{home.id}-pager" for parent in parent_cgroups()]
            if self.cgroups != cgroups_of(home):
                lines = b"\n".join(map(bytes, self.cgroups))
                write_atomically(self._state / served.PAGER / _CGROUPS, lines)
        for cgroup in self.cgroups:
            cgroup.mkdir(parents=True, exist_ok=True)
        (mount := self._state / served.MOUNT).unlink(missing_ok=True)
        mount.symlink_to(f"/proc/{os.getpid()}/fd/{self.connection.mount}")

    async def run(self) -> None:
        """Replaces the last vmm's pager, which may be of another release."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_running(_HOLDER))
            await asyncio.sleep(0)
            for pidfd in self._earlier:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                # Two at once could apply one write twice.
                await readable(pidfd)
                os.close(pidfd)
            group.create_task(self._keep_running(self._argv))

    async def close(self) -> None:
        self.connection.close()
        if self.may_stop:
            await remove_cgroups(self.cgroups)

    def _inherited(self) -> fuse.Connection | None:
        for pidfd in self._earlier:
            try:
                return fuse.connection_of(pidfd)
            except PermissionError:
                raise
            except OSError:  # It is exiting.
                continue
        return None

    async def _keep_running(self, argv: Sequence[str | Path]) -> None:
        output = self._state / served.PAGER / _LOG
        while True:
            try:
                with output.open("wb") as file:
                    pid = spawn(argv, self._state, file.fileno(), self.connection, self.cgroups, 0)
                pidfd = os.pidfd_open(pid)
                await readable(pidfd)
                with suppress(ChildProcessError):
                    os.waitid(os.P_PIDFD, pidfd, os.WEXITED | os.WNOHANG)  # noqa: ASYNC222
                os.close(pidfd)
                cause = output.read_text(errors="replace")[-2000:]
            except OSError as error:
                cause = str(error)
            log.warning("starting the pager again", extra={"program": argv[0], "error": cause})
            await asyncio.sleep(1 if cause else _RESTART_SECONDS)
