"""Prepares the inputs, and takes the samples in the emulated host. It needs root.

python -m tests.system.firecracker.beside_microsandbox [SAMPLES]
"""

import asyncio
import os
import signal
import sys
import tempfile
from pathlib import Path

from caisson_lib.settings import load_settings
from caisson_vmm.images import Images
from tests.support.emulated_host import machine
from tests.support.emulated_host.tree import CHECKOUT
from tests.support.installation import CACHE
from tests.system.firecracker.beside_microsandbox.inputs import (
    RELEASE,
    unpack_microsandbox,
    write_image,
)

SAMPLES = 7


def main():
    samples = int(sys.argv[1]) if sys.argv[1:] else SAMPLES
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(CHECKOUT)
    os.umask(0o022)
    cache = CACHE.resolve()
    images = asyncio.run(Images(cache, load_settings().vmm).build("base", print))
    with tempfile.TemporaryDirectory(prefix="caisson-microsandbox-", dir="/var/tmp") as name:
        print(f"Preparing {RELEASE} and its image", flush=True)
        packages, archive = Path(name, "packages"), Path(name, "image.tar")
        unpack_microsandbox(cache, packages)
        write_image(images.template.path, archive)
        compare = [sys.executable, "-m", f"{__package__}.compare", str(archive), str(samples)]
        command = ["env", f"PYTHONPATH={packages}", *compare]
        return machine.run(command, cache, 900 + 200 * samples, [packages, archive])


sys.exit(main())
