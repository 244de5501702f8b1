"""The build's own dockerd, which has BuildKit in it, and keeps its state on a drive.

The template's is running already, but its state is in the sandbox's disk. They share containerd.
"""

import http.client
import json
import socket
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

from . import STATE, StepError

_FOLDER = Path("/run/caisson-build/dockerd")
SOCKET = _FOLDER / "socket"
_LOG = Path("/var/log/build-dockerd.log")
_STOP_SECONDS = 120


class Image(NamedTuple):
    platform: str
    config: dict[str, Any]
    # Of its layers, the uppermost first.
    folders: list[str]


class Dockerd:
    def __init__(self, keep_bytes: int) -> None:
        settings = {
            "hosts": [f"unix://{SOCKET}"],
            "data-root": f"{STATE}/docker",
            "exec-root": str(_FOLDER),
            "pidfile": str(_FOLDER / "pid"),
            "containerd": "/run/containerd/containerd.sock",
            "containerd-namespace": "build",
            "containerd-plugins-namespace": "build-plugins",
            "storage-driver": "overlay2",
            # Under the limit that leaves the agent its memory.
            "cgroup-parent": "/commands/build",
            # Steps share the sandbox's network, which the gateway guards.
            "bridge": "none",
            "iptables": False,
            "builder": {"gc": {"enabled": True, "defaultKeepStorage": str(keep_bytes)}},
        }
        _FOLDER.mkdir(exist_ok=True)
        (file := _FOLDER / "daemon.json").write_text(json.dumps(settings))
        with _LOG.open("wb") as log:
            self._process = subprocess.Popen(
                ["dockerd", "--config-file", file], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_ready(self) -> None:
        while self._process.poll() is None:
            try:
                self.call("GET", "/version")
                return
            except OSError:
                time.sleep(0.1)
        last = _LOG.read_text(errors="replace").strip().splitlines()[-1:]
        raise StepError(f"BuildKit did not start. Build again. {''.join(last)[:500]}")

    def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        connection = http.client.HTTPConnection("docker")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(SOCKET))
            connection.request(method, path, body, {"Content-Type": "application/x-tar"})
            response = connection.getresponse()
            answer = json.loads(response.read())
        if response.status >= 400:
            raise StepError(f"dockerd refused {path}: {answer['message']}")
        return answer

    def image(self, image_id: str) -> Image:
        found = self.call("GET", f"/images/{image_id}/json")
        data = found["GraphDriver"]["Data"] or {}
        folders = f"{data.get('UpperDir', '')}:{data.get('LowerDir', '')}".split(":")
        platform = f"{found['Os']}/{found['Architecture']}"
        return Image(platform, found["Config"] or {}, [each for each in folders if each])

    def stop(self) -> bool:
        """Says whether it ran until now, and then ended in good order."""
        if self._process.poll() is not None:
            return False
        self._process.terminate()
        try:
            return self._process.wait(_STOP_SECONDS) == 0
        except subprocess.TimeoutExpired:
            return False
