"""Installs the pinned clients once, into the tests' cache."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.conda import conda_bin
from tests.support.installation import CACHE

_HERE = Path(__file__).parent
_NODE_MAJOR = 22
_NPM_PACKAGES = ["e2b@2.62.1", "@e2b/code-interpreter@2.9.1", "@e2b/cli@2.19.0"]
PYTHON_CLIENTS = ("old", "new")


def _cached(name, inputs, fill):
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder = CACHE / "e2b-clients" / f"{name}-{key}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            fill(draft := Path(work, "draft"))
            if not folder.exists():
                draft.rename(folder)
    return folder


def python_packages(client):
    """A folder for the PYTHONPATH of `python -S`."""
    pins = _HERE / f"{client}.txt"

    def fill(folder):
        install = ["uv", "pip", "install", "--quiet", "--no-config", "--compile-bytecode"]
        where = ["--python", sys.executable, "--target", folder]
        subprocess.run([*install, *where, "--requirements", pins], check=True)

    return _cached(client, [sys.version_info[:2], pins.read_text()], fill)


def node():
    """The machine's Node if it is new enough for E2B's SDK, and otherwise conda-forge's."""
    if own := shutil.which("node"):
        version = subprocess.check_output([own, "--print", "parseInt(process.versions.node)"])
        if int(version) >= _NODE_MAJOR:
            return Path(own)
    return conda_bin(f"nodejs={_NODE_MAJOR}") / "node"


def npm_project():
    """A folder whose node_modules has the SDKs and the command line."""

    def fill(folder):
        folder.mkdir()
        env = os.environ | {"PATH": f"{node().parent}:{os.environ['PATH']}"}
        install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*install, *_NPM_PACKAGES], env=env, check=True)

    return _cached("npm", _NPM_PACKAGES, fill)


def install_all():
    for client in PYTHON_CLIENTS:
        python_packages(client)
    node()
    npm_project()
