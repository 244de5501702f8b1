"""Reads one job as a line of JSON from stdin, where a tar archive may follow it."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import accounts, command, copying, exiting_on_error, layers

# The agent's modules, compiled for this same Python.
sys.path.append(f"/run/caisson/agent/usr/lib/python3.{sys.version_info.minor}")

from caisson_guest.trust import Trust, adding, variables

_NETWORK = (Path("/etc/resolv.conf"), Path("/etc/hosts"))
_ACTIONS: dict[str, Callable[..., None]] = {
    "layer": lambda: layers.apply(sys.stdin.buffer),
    "copy": lambda **job: copying.copy(sys.stdin.buffer, **job),
    "adapt": accounts.adapt,
    "default-user": accounts.add_default_user,
    "user": accounts.require,
    "workdir": copying.make_workdir,
    "run": command.run,
}


def _connect(network: dict[Path, bytes], trust: Trust, env: dict[str, str]) -> dict[str, str]:
    """Lets a command use the gateway, as every sandbox can. Gives its variables."""
    for path, content in network.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(content)
    # Ours is for the tree outside, which may differ in having a JDK.
    os.environ.pop(variables.JAVA, None)
    return variables.merged(adding.add(trust, env), env)


def main(root: str) -> None:
    job = json.loads(sys.stdin.buffer.readline())
    action = job.pop("action")
    network = {path: path.read_bytes() for path in _NETWORK if action == "run"}
    trust = adding.installed() if action == "run" else None
    # From here on an import would find the image's files.
    sys.meta_path.clear()
    os.chroot(root)
    os.chdir("/")
    os.umask(0o022)
    with exiting_on_error():
        if trust:
            job["env"] = _connect(network, trust, job["env"])
        _ACTIONS[action](**job)
    # The sender must not be cut off while it writes an archive's padding.
    with suppress(OSError):
        while sys.stdin.buffer.read(1 << 16):
            pass


main(sys.argv[1])
