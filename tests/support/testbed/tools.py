"""The clients that the base template lacks, fetched once and kept as one disk for guests."""

import asyncio
import shutil
import subprocess
from contextlib import contextmanager

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.host import layout
from caisson_vmm.images.agent import runtime_recipe
from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.images.debian import SUITE, Debian
from caisson_vmm.images.disks import pack_disk
from tests.support.installation import CACHE

_MOUNT = "/mnt/clients"
PYTHON_PATH = f"{_MOUNT}/python"
_WHEELS = ["uv", "requests", "httpx[http2]", "grpcio", "websockets"]
_NPM = "npm@10"
# What Debian's Node needs beyond the template, and its own library.
_NODE = [
    *("nodejs", "libcares2", "libicu76", "libuv1t64"),
    *("node-acorn", "node-cjs-module-lexer", "node-minimatch", "node-undici"),
]


def guest_tools():
    """A filesystem image, with its Python modules compiled."""
    return asyncio.run(_obtain()).path


async def _obtain():
    cache = Cache(CACHE)
    debian = Debian(cache.root / "debian", VmmSettings())
    # The agent has the same Python as the template.
    runtime = await cache.obtain(runtime_recipe(debian), print)

    async def make(work, progress):
        tree = work / "tree"
        library = [
            name for name in await debian.dependencies("nodejs", progress) if "libnode" in name
        ]
        await debian.unpack([*_NODE, *library], tree, progress)
        script = f"""
            mkdir runtime
            tar xf {runtime.path} -C runtime
            uv pip install --no-config --target runtime/python --only-binary :all: \\
                --python-version 3.13 --python-platform x86_64-manylinux_2_28 "$@"
            chroot runtime /usr/bin/python3 -m compileall -q \\
                --invalidation-mode=unchecked-hash /python
            mv runtime/python tree/
            mv tree/python/bin/uv tree/usr/bin/
            tar xf "$(npm pack --silent {_NPM})"
            mv package tree/npm
            ln -s ../../npm/bin/npm-cli.js tree/usr/bin/npm
            chmod -R a+rX tree"""
        subprocess.run(["sh", "-ec", script, "sh", *_WHEELS], cwd=work, check=True)
        return await pack_disk(tree, work / "disk")

    inputs = [2, SUITE, _NODE, _NPM, _WHEELS]
    recipe = Recipe("test-clients", "clients for the gateway's tests", inputs, make)
    return await cache.obtain(recipe, print)


@contextmanager
def equipped_sandbox(product, image, **options):
    """The image goes straight onto a volume's drive. An emulated guest would unpack for minutes."""
    volume = product.client.volumes.create("clients", size=(image.stat().st_size >> 20) + 1)
    with product.sandbox(volumes={_MOUNT: f"{volume.name}:ro"}, **options) as box:
        box.run(["umount", _MOUNT], user="root", check=True)
        drive = layout.machines_folder(product.installation.home) / box.id / layout.VOLUMES[0]
        with image.open("rb") as source, drive.open("r+b") as target:
            shutil.copyfileobj(source, target)
        script = f"""set -e
            blockdev --flushbufs /dev/vdd
            mount -o ro /dev/vdd {_MOUNT}
            ln -s {_MOUNT}/usr/bin/* /usr/bin
            ln -s {_MOUNT}/usr/lib/x86_64-linux-gnu/* /usr/lib/x86_64-linux-gnu
            ln -s {_MOUNT}/usr/share/nodejs /usr/share"""
        box.run(script, user="root", check=True)
        yield box
