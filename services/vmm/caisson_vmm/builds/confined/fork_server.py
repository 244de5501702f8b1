"""Forks a confined process whenever the vmm asks, on the socket that is its stdin.

It has done their imports, so that one starts in milliseconds and shares most of its memory. It is
root, but has no secret, and hears from nobody but the vmm.
"""

import gc
import importlib
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from caisson_vmm.builds.confined import archives, documents, registries
from caisson_vmm.builds.confined.serve import Handler, serve

PROGRAMS: dict[str, Callable[..., Mapping[str, Handler]]] = {
    "archives": lambda: archives.HANDLERS,
    "documents": lambda: documents.HANDLERS,
    "registries": lambda more_roots: {"request": registries.Requests(more_roots).request},
}
# What libraries import only on first use, by when no file can be opened.
_LATE_MODULES = (
    *("anyio._backends._asyncio", "anyio.streams.tls", "idna.uts46data"),
    *(f"encodings.{name}" for name in ("ascii", "idna", "latin_1", "punycode")),
)


def main() -> None:
    for name in _LATE_MODULES:
        importlib.import_module(name)
    gc.freeze()  # A collection in a child would otherwise write to every shared page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    vmm = socket.socket(fileno=0)
    while (received := socket.recv_fds(vmm, 1 << 16, 1))[1]:
        (program, scratch, *arguments), (calls,) = json.loads(received[0]), received[1]
        try:
            is_child = not os.fork()
        except OSError:  # Only this build fails, as its socket closes.
            traceback.print_exc()
            is_child = False
        if is_child:
            try:
                vmm.close()
                serve(socket.socket(fileno=calls), Path(scratch), PROGRAMS[program](*arguments))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(calls)


if __name__ == "__main__":
    main()
