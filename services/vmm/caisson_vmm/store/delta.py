"""Reads the pages in which something differs from its base, and writes them back over one."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caisson_vmm.host.sparse import data_ranges
from caisson_vmm.model.pages import SEGMENT, Pages, differing, pages_in, spans

_ZEROS = bytes(SEGMENT)


@dataclass(frozen=True)
class Patch:
    """Pages that are found in a file, counting from `origin`."""

    path: Path
    pages: Pages
    origin: int = 0


@dataclass(frozen=True)
class Delta:
    """A file of `size` bytes: the base, or else zeros, with each patch laid over it in turn."""

    size: int
    patches: Sequence[Patch]
    base: Path | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Delta":
        with open(path, "rb", 0) as file:
            return cls(path.stat().st_size, [Patch(path, pages_in(data_ranges(file.fileno())))])

    def segments(self) -> list[int]:
        return sorted({index for patch in self.patches for index in patch.pages})

    def read(self, index: int) -> tuple[int, bytes]:
        """Which of a segment's pages differ from the base, and those pages joined."""
        offset = index * SEGMENT
        content = bytearray(SEGMENT)
        view = memoryview(content)
        bits = 0
        for patch in reversed(self.patches):
            if not (wanted := patch.pages.get(index, 0) & ~bits):
                continue
            bits |= wanted
            with open(patch.path, "rb", 0) as file:
                for start, end in spans(wanted):
                    read = os.preadv(
                        file.fileno(), [view[start:end]], patch.origin + offset + start
                    )
                    if offset + start + read < min(offset + end, self.size):
                        raise OSError(errno.EIO, "ended early", str(patch.path))
        bits = differing(bits, content, self._base_segment(offset))
        return bits, b"".join(view[start:end] for start, end in spans(bits))

    def _base_segment(self, offset: int) -> bytes:
        if not self.base:
            return _ZEROS
        with open(self.base, "rb") as file:
            file.seek(offset)
            return file.read(SEGMENT).ljust(SEGMENT, b"\0")


def write_pages(descriptor: int, index: int, bits: int, joined: bytes | memoryview) -> None:
    rest = memoryview(joined)
    for start, end in spans(bits):
        while start < end:
            written = os.pwrite(descriptor, rest[: end - start], index * SEGMENT + start)
            start, rest = start + written, rest[written:]


def write_out(delta: Delta, target: Path) -> None:
    """Makes a sparse file from a delta that has no base."""
    with open(target, "xb", 0) as file:
        for index in delta.segments():
            write_pages(file.fileno(), index, *delta.read(index))
        file.truncate(delta.size)
