"""Debian's Prometheus, unpacked into the tests' cache so that no system service starts."""

import fcntl
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.support.installation import CACHE
from tests.support.needs import uses

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"


def program(name):
    uses("download")
    root = CACHE / "prometheus"
    root.mkdir(parents=True, exist_ok=True)
    path = root / "usr/bin" / name
    with open(root / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Releases after Debian 12 give promtool a package of its own.
        for package in ("prometheus", name):
            if not (path.exists() and (root / f"{package}.done").exists()):
                _unpack(package, root)
            if path.exists():
                return path
    raise AssertionError(f"No package has {name}.")


def _unpack(package, root):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).iterdir(), root], check=True)
    (root / f"{package}.done").touch()


def promtool(*arguments, input=None):
    result = subprocess.run(
        [program("promtool"), *arguments], input=input or "", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, params=None):
        reply = httpx.get(f"{self._url}/api/v1/{path}", params=params, trust_env=False, timeout=60)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def query(self, expression):
        return self.get("query", {"query": expression})["result"]

    def value(self, expression):
        """None if there is no such series."""
        result = self.query(expression)
        assert len(result) <= 1, result
        return float(result[0]["value"][1]) if result else None

    def series(self, selector):
        return self.get("series", {"match[]": selector})

    def rules(self):
        return {
            rule["name"]: rule for group in self.get("rules")["groups"] for rule in group["rules"]
        }
