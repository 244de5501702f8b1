"""The clients that the base template lacks, fetched once and kept as one archive for guests."""

import asyncio
import subprocess

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.debian import SUITE, Debian
from tests.support.installation import CACHE

PYTHON_PATH = "/opt/clients"
_WHEELS = ["uv", "requests", "httpx[http2]", "grpcio", "websockets"]
_NPM = "npm@10"
# What Debian's Node needs beyond the template, and its own library.
_NODE = [
    *("nodejs", "libcares2", "libicu76", "libuv1t64"),
    *("node-acorn", "node-cjs-module-lexer", "node-minimatch", "node-undici"),
]


def guest_tools():
    """A tar file to unpack at a guest's root."""
    cache = Cache(CACHE)
    debian = Debian(cache.root / "debian", VmmSettings())

    async def make(work, progress):
        tree = work / "tree"
        library = [
            name for name in await debian.dependencies("nodejs", progress) if "libnode" in name
        ]
        await debian.unpack([*_NODE, *library], tree, progress)
        script = f"""
            uv pip install --no-config --target tree{PYTHON_PATH} --only-binary :all: \\
                --python-version 3.13 --python-platform x86_64-manylinux_2_28 "$@"
            mv tree{PYTHON_PATH}/bin/uv tree/usr/bin/
            tar xf "$(npm pack --silent {_NPM})"
            mv package tree/opt/npm
            ln -s /opt/npm/bin/npm-cli.js tree/usr/bin/npm
            rm -r tree/usr/share/doc tree/opt/npm/docs tree/opt/npm/man
            tar cf tools.tar --mode=a+rX -C tree opt usr"""
        subprocess.run(["sh", "-ec", script, "sh", *_WHEELS], cwd=work, check=True)
        return work / "tools.tar"

    inputs = [1, SUITE, _NODE, _NPM, _WHEELS]
    recipe = Recipe("test-clients", "clients for the gateway's tests", inputs, make)
    return asyncio.run(cache.obtain(recipe, print)).path
