"""Runs in the guest, and holds memory for the trial to check.

Each line of input gives one seed for each region. A region is written only when its seed changes,
and the answer is every region's checksum.
"""

import mmap
import random
import sys
import zlib

# Many records of any file system, so that one which stores zeros as holes has some to drop.
REGION_BYTES = 4 << 20
ZEROS = "zeros"


def content(seed: str) -> bytes:
    return bytes(REGION_BYTES) if seed == ZEROS else random.Random(seed).randbytes(REGION_BYTES)


def main() -> None:
    regions: list[mmap.mmap] = []
    held: dict[int, str] = {}
    for line in sys.stdin:
        for index, seed in enumerate(line.split()):
            if index == len(regions):
                regions.append(mmap.mmap(-1, REGION_BYTES, mmap.MAP_PRIVATE))
            if held.get(index) != seed:
                regions[index][:] = content(seed)
                held[index] = seed
        print(*map(zlib.crc32, regions), flush=True)


if __name__ == "__main__":
    main()
