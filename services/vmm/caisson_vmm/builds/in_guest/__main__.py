"""Reads one job as a line of JSON from stdin, where a tar archive may follow it."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import FAILED, PREFIX, StepError, accounts, command, copying, layers

_AUTHORITY = Path("/usr/local/share/ca-certificates/caisson.crt")
_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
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


def _connect(files: dict[Path, bytes]) -> None:
    """Lets a command use the gateway, as every sandbox can."""
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(content)
    _BUNDLE.parent.mkdir(parents=True, exist_ok=True)
    with _BUNDLE.open("ab+") as bundle:
        bundle.seek(0)
        if files[_AUTHORITY] not in bundle.read():
            bundle.write(b"\n" + files[_AUTHORITY])


def main(root: str) -> None:
    job = json.loads(sys.stdin.buffer.readline())
    action = job.pop("action")
    outside = {path: path.read_bytes() for path in (_AUTHORITY, *_NETWORK) if action == "run"}
    # From here on an import would find the image's files.
    sys.meta_path.clear()
    os.chroot(root)
    os.chdir("/")
    os.umask(0o022)
    try:
        if outside:
            _connect(outside)
        _ACTIONS[action](**job)
    except (StepError, OSError) as error:
        print(f"\n{PREFIX}{error}", file=sys.stderr)
        sys.exit(FAILED)
    # The sender must not be cut off while it writes an archive's padding.
    with suppress(OSError):
        while sys.stdin.buffer.read(1 << 16):
            pass


main(sys.argv[1])
