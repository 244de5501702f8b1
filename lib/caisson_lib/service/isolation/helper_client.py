"""A service's side of its `helper`."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from caisson_lib.base.files import write_atomically
from caisson_lib.service.isolation import helper


class Helper:
    # That of this process, if it is isolated.
    current: ClassVar["Helper | None"] = None

    def __init__(self, own: Sequence[Path], sockets: Sequence[str], collector: str) -> None:
        """Starts it, so call this as root and among the host's mounts."""
        self.own, self.sockets = list(own), list(sockets)
        self._collector = collector
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        kept = {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_"))}
        with theirs:
            argv = [sys.executable, "-P", "-m", helper.__name__]
            self._process = subprocess.Popen(argv, stdin=theirs.fileno(), env=kept)
        # Readable once it has ended.
        self.ended = os.pidfd_open(self._process.pid)

    def begin(
        self, uid: int, view: Path, files: Mapping[str, str], folders: Mapping[str, str]
    ) -> None:
        """Returns once the first copies are there."""
        plan = {"uid": uid, "files": files, "folders": folders, "sockets": self.sockets}
        message = json.dumps(
            plan | {"own": self.own, "collector": self._collector}, default=str
        ).encode()
        root = os.open(view, os.O_PATH)
        try:
            self.ask(message, [root])
        finally:
            os.close(root)

    def ask(self, request: bytes, descriptors: Sequence[int] = ()) -> list[int]:
        with self._lock:
            socket.send_fds(self._socket, [request], descriptors)
            answer, received, _, _ = socket.recv_fds(self._socket, 16, 1)
        if not answer:
            raise ConnectionResetError(0, "the service's helper has ended")
        if number := int(answer):
            raise OSError(number, os.strerror(number))
        return received

    def connect(self, path: str) -> socket.socket:
        (descriptor,) = self.ask(helper.CONNECT + bytes([self.sockets.index(path)]))
        return socket.socket(fileno=descriptor)


def write_own_file(path: Path, data: bytes) -> None:
    """Durably replaces one of the files that the service named to `run_service`."""
    if current := Helper.current:
        current.ask(helper.WRITE + bytes([current.own.index(path)]) + data)
    else:
        write_atomically(path.resolve(), data)
