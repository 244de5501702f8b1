"""An IPython kernel that takes on its sandbox's variables and random seeds before each cell.

It may have started in a base snapshot, long before its sandbox existed, or in another sandbox.
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from jupyter_client.jsonutil import json_default
from traitlets.config import Config

from caisson_guest.interpreter import formats

# With the `ipc` transport, a port is only the suffix of a socket's name.
PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}


def run_kernel(address: str) -> None:
    config = Config()
    config.IPKernelApp.update(PORTS, transport="ipc", ip=address, connection_file=f"{address}.json")
    # A signature would add nothing: only root can reach the sockets.
    config.Session.key = b""
    config.HistoryManager.enabled = False
    config.PlainTextFormatter.max_seq_length = 0
    app = IPKernelApp.instance(config=config)
    app.initialize([])
    app.shell.run_line_magic("colors", "nocolor")
    app.session.pack = _pack
    # A script's `exit()` should end the cell, and not the kernel.
    app.shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    formats.install(app.shell)
    state = _SandboxState()
    app.shell.events.register(
        "pre_run_cell", lambda _: state.update(app.kernel.get_parent()["metadata"])
    )
    app.start()


def _pack(message: object) -> bytes:
    """In ASCII: Jupyter's own packer fails on a lone surrogate, and loses the output around it."""
    return json.dumps(message, default=json_default).encode()


class _SandboxState:
    def __init__(self) -> None:
        self._sandbox_id: str | None = None
        self._given: Mapping[str, str] = {}
        self._replaced: dict[str, str | None] = {}

    def update(self, metadata: Mapping[str, Any]) -> None:
        if metadata["sandbox_id"] != self._sandbox_id:
            self._sandbox_id = metadata["sandbox_id"]
            _reseed()
        if metadata["env"] != self._given:
            self._change_environment(metadata["env"])

    def _change_environment(self, given: Mapping[str, str]) -> None:
        """Touches only what differs from the last cell's, so that what code has set stays."""
        for name in self._given.keys() - given.keys():
            if (earlier := self._replaced.pop(name)) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = earlier
        for name, value in given.items():
            if self._given.get(name) != value:
                self._replaced.setdefault(name, os.environ.get(name))
                os.environ[name] = value
        self._given = given
        time.tzset()


def _reseed() -> None:
    """Every generator that libraries keep for themselves. The agent has reseeded the system's."""
    random.seed()
    tempfile._name_sequence = None  # type: ignore[attr-defined]
    multiprocessing.current_process().authkey = os.urandom(32)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(64), 64.0)
