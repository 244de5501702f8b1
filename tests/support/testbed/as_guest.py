"""Runs a program of the host with a guest's network, resolver and trust, and none of its own.

It is for clients that are too slow under emulation. The guest's files are written to overlays in a
private mount namespace, so the host's stay as they are.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from caisson_proto.netgw.v1.network_pb2 import GetTrustResponse


def run_as_guest(namespace, trust, name, *arguments):
    private = ["unshare", "--mount", "--propagation=private", sys.executable, "-P", __file__]
    program = shutil.which(name)
    assert program, f"These tests need {name} on PATH."
    with tempfile.TemporaryDirectory() as scratch, namespace.entered():
        return subprocess.run(
            [*private, scratch, program, *arguments],
            input=trust.SerializeToString(),
            capture_output=True,
        )


def _become(scratch, command, trust):
    # An empty home, so that nothing of the host's own account is trusted.
    home = scratch / "home"
    home.mkdir()
    trust.files.add(path="/etc/resolv.conf", content=f"nameserver {GATEWAY_ADDRESS}\n".encode())
    overlaid = set()
    for file in trust.files:
        path = Path(file.path)
        if path.is_relative_to("/home"):
            continue
        if path.is_relative_to("/root"):
            path = home / path.relative_to("/root")
        elif (top := path.parts[1]) not in overlaid:
            overlaid.add(top)
            _overlay(Path("/", top), scratch / top)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replaced rather than opened, since a link could lead out of the overlay.
        before = path.read_bytes() if file.append and path.exists() else b""
        path.unlink(missing_ok=True)
        path.write_bytes(before + file.content)
    env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "TMPDIR": str(home), **trust.env}
    os.execve(command[0], command, env)


def _overlay(folder, scratch):
    scratch.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", scratch], check=True)
    for name in ("upper", "work"):
        (scratch / name).mkdir()
    options = f"lowerdir={folder},upperdir={scratch}/upper,workdir={scratch}/work"
    subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", folder], check=True)


if __name__ == "__main__":
    _become(Path(sys.argv[1]), sys.argv[2:], GetTrustResponse.FromString(sys.stdin.buffer.read()))
