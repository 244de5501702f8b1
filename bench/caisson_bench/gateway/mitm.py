"""The baseline: mitmdump, terminating TLS, verifying the origin, checking and injecting."""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from caisson.cli.output import note
from caisson_bench.gateway import origin
from caisson_bench.gateway.load import Route
from caisson_bench.harness.namespaces import Namespace
from caisson_bench.harness.processes import listens, serving

_PORT = 8443


def find_or_install(cache: Path) -> Path:
    """mitmproxy pins libraries that Caisson also uses, so it gets an environment of its own."""
    if found := shutil.which("mitmdump"):
        return Path(found)
    environment = cache / "mitmproxy"
    installed = environment / "installed"
    if not installed.exists():
        note(f"Installing mitmproxy in {environment}")
        for step in (
            [sys.executable, "-m", "venv", "--clear", str(environment)],
            [str(environment / "bin/pip"), "install", "--quiet", "mitmproxy>=11"],
        ):
            done = subprocess.run(step, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(
                    f"Cannot install mitmproxy. Put mitmdump on PATH.\n{done.stdout}{done.stderr}"
                )
        installed.touch()
    return environment / "bin/mitmdump"


def version(mitmdump: Path) -> str:
    report = subprocess.run([mitmdump, "--version"], capture_output=True, text=True, check=True)
    return report.stdout.split()[1]


@contextmanager
def through_mitmproxy(
    mitmdump: Path, worker: Namespace, folder: Path, origin_root: Path, secret: str
) -> Iterator[Route]:
    placeholder = secrets.token_hex(20)
    options = {
        "confdir": folder / "mitmproxy",
        "mode": f"reverse:https://{origin.ADDRESS}",
        "listen_host": "127.0.0.1",
        "listen_port": _PORT,
        "keep_host_header": "true",
        "ssl_verify_upstream_trusted_ca": origin_root,
        # A small body goes out in one write with its headers; a large one is never held whole.
        "stream_large_bodies": "64k",
    }
    command: list[str | Path] = [mitmdump, "--quiet"]
    command += ["--scripts", Path(__file__).with_name("mitm_addon.py")]
    command += [f"--set={name}={value}" for name, value in options.items()]
    told = {"BENCH_HOST": origin.HOST, "BENCH_PLACEHOLDER": placeholder, "BENCH_SECRET": secret}
    with serving(
        worker,
        command,
        log=folder / "mitmdump.log",
        ready=lambda: listens(worker, "127.0.0.1", _PORT),
        env=os.environ | told,
    ):
        trust = (folder / "mitmproxy/mitmproxy-ca-cert.pem").read_text()
        yield Route(worker, "127.0.0.1", _PORT, trust, placeholder)
