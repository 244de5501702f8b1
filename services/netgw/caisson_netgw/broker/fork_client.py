"""Starts the fork server, and asks it for proxies."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from caisson_lib.base.descriptors import readable
from caisson_lib.settings import Settings
from caisson_netgw.link.startup import ProxySettings

COMMAND = [sys.executable, "-P", "-m", "caisson_netgw.fork_server"]
# A proxy inherits no other variable, since netgw's hold credentials.
_INHERITED = ("LANG", "LC_", "LD_LIBRARY_PATH", "OPENSSL_", "PYTHON", "SSL_CERT_")


class Forked(NamedTuple):
    pid: int
    pidfd: int


def _spawn(stdin: socket.socket, env: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(COMMAND, stdin=stdin.fileno(), env=env)


class ForkClient:
    def __init__(self, settings: Settings) -> None:
        self._settings = ProxySettings.of(settings)
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        """Raises OSError if it does not come up, having said why in the log."""
        await self.close()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        with theirs, open(os.memfd_create("settings"), "w+b") as settings:
            settings.write(self._settings.encode())
            settings.seek(0)
            self._process = _spawn(theirs, env)
            theirs.close()  # Or its end would not be noticed.
            await self._ask([settings.fileno()])

    async def fork(self, descriptors: Sequence[int]) -> Forked:
        """The proxy gets copies of them."""
        async with self._turn:
            if not self._process or self._process.poll() is not None:
                await self.start()
            pid, (pidfd,) = await self._ask(descriptors)
            return Forked(int(pid), pidfd)

    async def close(self) -> None:
        """Its proxies end with it."""
        if process := self._process:
            self._process = None
            self._socket.close()
            process.kill()
            await asyncio.to_thread(process.wait)

    async def _ask(self, descriptors: Sequence[int]) -> tuple[bytes, list[int]]:
        socket.send_fds(self._socket, [b"?"], descriptors)
        while True:
            await readable(self._socket.fileno())
            with suppress(BlockingIOError):
                answer, received, _, _ = socket.recv_fds(self._socket, 32, 1)
                if not answer:
                    raise OSError("the fork server has ended")
                if answer == b"!":
                    raise OSError("the fork server cannot fork")
                return answer, received
