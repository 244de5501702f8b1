"""Forks kernels. It is a process apart because the server has threads, and so cannot fork."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from caisson_guest import interpreter
from caisson_guest.interpreter import RefusedError, preload
from caisson_guest.interpreter.kernel import run_kernel

_PR_SET_PDEATHSIG = 1


class ForkServer:
    """The server's end."""

    def __init__(self, requests: socket.socket) -> None:
        requests.setblocking(False)
        self._requests = requests
        self._lock = asyncio.Lock()

    async def fork(self, address: str) -> int:
        """Gives the pid of a new kernel. It must not be cancelled, or answers get out of step."""
        loop = asyncio.get_running_loop()
        async with self._lock:
            await loop.sock_sendall(self._requests, address.encode())
            pid = int(await loop.sock_recv(self._requests, 64))
        if not pid:
            raise RefusedError(
                "LIMIT_EXCEEDED", "There is no room for a kernel. Delete a context, or end a task."
            )
        return pid


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(requests: socket.socket, origins: preload.Origins) -> None:
    """Until the server has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while address := requests.recv(4096):
        try:
            if not (pid := os.fork()):
                requests.close()
                _become_kernel(address.decode(), origins)
        except OSError:
            pid = 0
        requests.send(b"%d" % pid)


def _become_kernel(address: str, origins: preload.Origins) -> NoReturn:
    try:
        end_with_parent()
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # When memory runs out, a kernel goes before the server that has to report it.
        Path("/proc/self/oom_score_adj").write_text("500")
        if not preload.is_current(origins):
            os.execv(sys.executable, [sys.executable, interpreter.PROGRAM, address])
        run_kernel(address)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
