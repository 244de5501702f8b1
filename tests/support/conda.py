"""Programs from conda-forge, each installed once into the tests' cache."""

import fcntl
import re
import shutil
import subprocess
import sys

from tests.support.installation import CACHE
from tests.support.needs import uses

_CHANNEL = "conda-forge"
_BY_RATTLER = """
import asyncio, sys, rattler

async def main(channel, prefix, *packages):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
"""


def conda_bin(*packages):
    """The folder with these packages' programs. Pin each, as in `conda_bin("seaweedfs=4.18")`."""
    uses("download")
    folder = CACHE / "conda"
    folder.mkdir(parents=True, exist_ok=True)
    prefix = folder / re.sub(r"[^\w.+]", "-", "+".join(packages))
    installed = prefix / ".installed"
    if not installed.exists():
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed.exists():
                _install(prefix, packages)
                installed.touch()
    return prefix / "bin"


def _install(prefix, packages):
    """By the machine's micromamba, which knows its mirror, or else by conda's own library."""
    shutil.rmtree(prefix, ignore_errors=True)
    if micromamba := shutil.which("micromamba"):
        options = ["--yes", "--quiet", "--override-channels", "--channel", _CHANNEL]
        argv = [micromamba, "create", *options, "--prefix", prefix]
    else:
        # In a process of its own, since the test may be in an event loop already.
        argv = [sys.executable, "-c", _BY_RATTLER, _CHANNEL, prefix]
    result = subprocess.run(
        [*argv, *packages], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
