"""The root process beside an isolated service, which ends with it.

It keeps copies of the service's files up to date in the service's view. On request it replaces one
of the service's own files, or connects to its database. It also passes on traces to a collector's
Unix socket. The service can name only a place in the lists that it sent while it was root, so none
of the host's files need ever be the service's.
"""

import errno
import json
import os
import select
import socket
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from caisson_lib.base.files import write_atomically

WRITE, CONNECT = b"w", b"c"
# In the view. What is sent there goes on to the collector of traces.
COLLECTOR = "/collector.sock"
MAX_MESSAGE = 1 << 16
_FILE_SECONDS, _FOLDER_SECONDS, _CONNECT_SECONDS = 0.5, 10, 5


class Copies:
    def __init__(self, uid: int, files: dict[Path, Path], folders: dict[Path, Path]) -> None:
        """Each is a copy with its original."""
        self._uid, self._files, self._folders = uid, files, folders
        self._stamps: dict[Path, object] = {}
        self._folders_due = 0.0

    def refresh(self) -> None:
        for copy, original in self._files.items():
            self._refresh(copy, original)
        if time.monotonic() >= self._folders_due:
            self._folders_due = time.monotonic() + _FOLDER_SECONDS
            for copy, original in self._folders.items():
                for name in {path.name for each in (copy, original) for path in each.glob("[!.]*")}:
                    # Such a folder is searched by hash, and some keep keys beside certificates.
                    if name[8:9] == "." and name[9:].lstrip("r").isdigit():
                        self._refresh(copy / name, original / name)

    def _refresh(self, copy: Path, original: Path) -> None:
        try:
            found = original.stat()
            if not stat.S_ISREG(found.st_mode):
                raise FileNotFoundError
            stamp = found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns
            if stamp != self._stamps.get(copy):
                draft = copy.with_name(".draft")
                write_atomically(draft, original.read_bytes(), durable=False)
                os.chown(draft, self._uid, -1)
                draft.replace(copy)
                # File times are coarse, so a write in this very moment may not change them.
                settled = abs(time.time() - found.st_ctime) > 0.1
                self._stamps[copy] = stamp if settled else None
        except (FileNotFoundError, NotADirectoryError):
            if self._stamps.pop(copy, False) is not False:
                copy.unlink(missing_ok=True)
        except OSError as error:
            if self._stamps.get(copy) != error.errno:
                self._stamps[copy] = error.errno
                print(f"Cannot read {original}: {error.strerror}.", file=sys.stderr, flush=True)


def _answer(
    service: socket.socket, request: bytes, own: list[str], sockets: list[str], copies: Copies
) -> None:
    verb, index, data = request[:1], int.from_bytes(request[1:2]), request[2:]
    try:
        if verb == WRITE and index < len(own) and len(request) < MAX_MESSAGE:
            write_atomically(Path(own[index]).resolve(), data)
            copies.refresh()
            service.send(b"0")
        elif verb == CONNECT and index < len(sockets):
            with socket.socket(socket.AF_UNIX) as database:
                database.settimeout(_CONNECT_SECONDS)
                database.connect(sockets[index])
                socket.send_fds(service, [b"0"], [database.fileno()])
        else:
            service.send(b"%d" % errno.EPERM)
    except OSError as error:
        service.send(b"%d" % (error.errno or errno.EIO))


def _relay(listener: socket.socket, path: str) -> None:
    """One connection at a time, as the exporter has. A mount would not outlast the collector."""
    while True:
        with suppress(OSError), listener.accept()[0] as near, socket.socket(socket.AF_UNIX) as far:
            far.connect(path)
            back = threading.Thread(target=_pass_on, args=(far, near), daemon=True)
            back.start()
            _pass_on(near, far)
            back.join()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(MAX_MESSAGE):
            target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _serve(service: socket.socket) -> None:
    message, descriptors, _, _ = socket.recv_fds(service, MAX_MESSAGE, 1)
    if not message:
        return
    plan, view = json.loads(message), f"/proc/self/fd/{descriptors[0]}"
    files, folders = (
        {Path(view + copy): Path(original) for copy, original in plan[kind].items()}
        for kind in ("files", "folders")
    )
    if plan["collector"]:
        listener = socket.create_server(view + COLLECTOR, family=socket.AF_UNIX)
        os.chown(view + COLLECTOR, plan["uid"], -1)
        threading.Thread(target=_relay, args=(listener, plan["collector"]), daemon=True).start()
    copies = Copies(plan["uid"], files, folders)
    copies.refresh()
    service.send(b"0")
    while True:
        if not select.select([service], [], [], _FILE_SECONDS)[0]:
            copies.refresh()
        elif request := service.recv(MAX_MESSAGE):
            _answer(service, request, plan["own"], plan["sockets"], copies)
        else:
            return


if __name__ == "__main__":
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=0))
