"""Bytes that the host and a guest both make from a name. A guest runs this file to write them."""

import sys
from collections.abc import Iterator
from random import Random

_BLOCK, _PAGE = 1_000_000, 4096


def blocks(name: str, megabytes: int) -> Iterator[bytes]:
    """They do not compress, and no two pages are alike."""
    chance = Random(name)
    block = bytearray(chance.randbytes(_BLOCK))
    for _ in range(megabytes):
        for start in range(4):
            block[start::_PAGE] = chance.randbytes(len(block[start::_PAGE]))
        yield bytes(block)


if __name__ == "__main__":
    for path in sys.argv[2:]:
        with open(path, "wb", 0) as file:
            file.writelines(blocks(path, int(sys.argv[1])))
