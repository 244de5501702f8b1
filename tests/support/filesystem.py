"""A real file system on a loop device, in a mount namespace of its own."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL

from tests.support.needs import uses

_CLONE_NEWNS = 0x20000


def on_filesystem(folder, kind, size_mib, work):
    """Calls `work(mount_point)` in a thread, which alone, with its children, sees the mount."""
    uses("root")
    image, point = folder / f"{kind}.img", folder / kind
    point.mkdir()
    with open(image, "xb") as file:
        file.truncate(size_mib << 20)
    subprocess.run([f"mkfs.{kind}", "-q", image], check=True, capture_output=True)

    def mounted():
        assert CDLL(None).unshare(_CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-o", "loop", image, point], check=True)
        try:
            return work(point)
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)

    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(mounted).result()
    finally:
        image.unlink()


def fill(folder, leave_mib):
    """Takes the free space with a file named `filler`."""
    filler = folder / "filler"
    os.sync()
    with open(filler, "xb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - (leave_mib << 20))
    return filler
