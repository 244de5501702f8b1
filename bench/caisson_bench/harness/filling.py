"""Fills a sandbox's disk or memory with bytes that neither compress nor repeat within a chunk."""

from caisson import Sandbox

# An emulated guest's /dev/urandom is too slow for gigabytes.
_FILL = """
import os, sys
block, left = bytearray(os.urandom(8 << 20)), int(sys.argv[2])
with open(sys.argv[1], "wb", 0) as file:
    while left:
        block[::4096] = os.urandom(len(block) // 4096)
        left -= file.write(memoryview(block)[:left])
    os.fsync(file.fileno())
"""


def fill_disk(box: Sandbox, name: str, size: int) -> None:
    box.run(["python3", "-c", _FILL, f"/var/tmp/{name}", str(size)], check=True, timeout=3600)


def fill_memory(box: Sandbox, size: int) -> None:
    box.run("mount -t tmpfs -o size=100% held /mnt", user="root", check=True)
    box.run(["python3", "-c", _FILL, "/mnt/held", str(size)], check=True, timeout=3600)
