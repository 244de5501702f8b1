"""Starts the server and the fork server, or one kernel."""

import asyncio
import fcntl
import os
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

from caisson_guest import interpreter


def main() -> None:
    if sys.argv[1:]:
        from caisson_guest.interpreter.kernel import run_kernel

        run_kernel(sys.argv[1])
        return
    if not find_spec("ipykernel"):
        sys.exit("ipykernel is not installed.")
    lock = os.open(f"{interpreter.PROGRAM}/lock", os.O_CREAT | os.O_RDWR)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    # Before the slow imports, so that early callers queue.
    Path(interpreter.SOCKET).unlink(missing_ok=True)
    listener = socket.create_server(interpreter.SOCKET, family=socket.AF_UNIX, backlog=512)

    from caisson_guest.interpreter import fork_server, preload, server

    origins = preload.preload()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        os.close(lock)
        listener.close()
        ours.close()
        fork_server.serve(theirs, origins)
    else:
        theirs.close()
        fork_server.end_with_parent()
        asyncio.run(server.serve(listener, fork_server.ForkServer(ours)))
