"""Programs from conda-forge, each installed once into the tests' cache."""

import fcntl
import re
import shutil
import subprocess

from tests.support.installation import CACHE
from tests.support.needs import uses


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
    micromamba = shutil.which("micromamba")
    assert micromamba, f"Install micromamba, which gets {', '.join(packages)} from conda-forge."
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    result = subprocess.run(
        [micromamba, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
