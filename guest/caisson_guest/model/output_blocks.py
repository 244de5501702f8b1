"""A stretch of one process's output: stdout and stderr, in the order that they came. No I/O."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

STDOUT, STDERR, SKIPPED = range(3)

BLOCK_BYTES = 256 * 1024
_MAX_SWITCHES = 4096


class Piece(NamedTuple):
    kind: int
    data: bytes
    end: int


class Block:
    """It is in memory until it has a file, which holds its switches and then its data."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.data = bytearray()
        # The positions in the data at which the stream changes. It begins as stdout.
        self.switches = array("I")
        self.switch_bytes = 0
        self.sealed = False
        self.file: int | None = None

    @property
    def size(self) -> int:
        return self.end - self.start + self.switch_bytes

    def append(self, kind: int, data: bytes) -> None:
        if kind != len(self.switches) % 2:
            self.switches.append(len(self.data))
            self.switch_bytes += self.switches.itemsize
        self.data += data
        self.end += len(data)
        self.sealed = len(self.data) >= BLOCK_BYTES or len(self.switches) >= _MAX_SWITCHES

    def move_to(self, file: int) -> None:
        self.file, self.data, self.switches = file, bytearray(), array("I")


def split(start: int, switches: Sequence[int], offset: int, data: bytes) -> Iterator[Piece]:
    """Parts the data at `offset`, of a block that begins at `start`, into its streams."""
    first, taken = offset - start, 0
    index = bisect_right(switches, first)
    while taken < len(data):
        until = min(switches[index] - first, len(data)) if index < len(switches) else len(data)
        if until > taken:
            yield Piece(index % 2, data[taken:until], offset + until)
            taken = until
        index += 1
