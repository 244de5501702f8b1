"""Reads the pages in which a file differs from its last save, and from its base."""

import errno
import os
import secrets
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import ne
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from caisson_proto.vmm.v1.storage_pb2 import StoredFile
from caisson_vmm.host.sparse import data_ranges, write_all
from caisson_vmm.model.pages import (
    PAGE,
    SEGMENT,
    SEGMENT_PAGES,
    Pages,
    differing,
    pages_in,
    pages_marked,
    spans,
)

_ZEROS = bytes(SEGMENT)
_UNKNOWN = array("Q", bytes(8 * SEGMENT_PAGES))


@dataclass(frozen=True)
class Patch:
    """Pages that are found in a file, counting from `origin`."""

    path: Path
    pages: Pages
    origin: int = 0


class PageHashes:
    """What each page held when it was last read, where nothing else says which have changed."""

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._segments: dict[int, array[int]] = {}

    def copy(self) -> "PageHashes":
        other = PageHashes()
        other._seed, other._segments = self._seed, dict(self._segments)
        return other

    def forget(self, pages: Pages) -> None:
        for index in pages.keys() & self._segments.keys():
            new = self._segments[index] = self._segments[index][:]
            for start, end in spans(pages[index]):
                run = slice(start // PAGE, end // PAGE)
                new[run] = _UNKNOWN[run]

    def changed(self, index: int, bits: int, pages: Sequence[memoryview]) -> int:
        """Those of a segment's `bits` whose pages are new to it. It then knows them."""
        old = self._segments.get(index, _UNKNOWN)
        new = self._segments[index] = old[:]
        for start, end in spans(bits):
            run = slice(start // PAGE, end // PAGE)
            new[run] = array("Q", map(xxh3_64_intdigest, pages[run], repeat(self._seed)))
        return 0 if new == old else pages_marked(bytes(map(ne, old, new)), 0)[0]


class _Buffer(threading.local):
    """Faulting in fresh memory for each segment would cost more than reading it."""

    def __init__(self) -> None:
        self.view = memoryview(bytearray(SEGMENT))
        self.pages = [self.view[start : start + PAGE] for start in range(0, SEGMENT, PAGE)]


_buffer = _Buffer()


class Changes(NamedTuple):
    """Of one segment."""

    # The pages for which the parent no longer holds.
    changed: int
    # Those of them that differ from the base, and their content, joined.
    bits: int
    joined: bytes


@dataclass(frozen=True)
class Delta:
    """A file of `size` bytes: the base, or else zeros, then the parent, and then each patch."""

    size: int
    patches: Sequence[Patch]
    # Its file or, if that is not here, the pages of it that are not zero.
    base: Path | Pages = field(default_factory=dict)
    # An earlier save of the file. Its chunks are named again, and are not read.
    parent: StoredFile = field(default_factory=StoredFile)
    # Pages that are the base's again, whatever the parent has.
    cleared: Pages = field(default_factory=dict)
    # As of the parent.
    hashes: PageHashes | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Delta":
        return cls(path.stat().st_size, [Patch(path, data_pages(path))])

    def segments(self) -> list[int]:
        return sorted({index for patch in self.patches for index in patch.pages})

    def read(self, index: int) -> Changes:
        offset, view, bits = index * SEGMENT, _buffer.view, 0
        for patch in reversed(self.patches):
            if not (wanted := patch.pages.get(index, 0) & ~bits):
                continue
            bits |= wanted
            with open(patch.path, "rb", 0) as file:
                for start, end in spans(wanted):
                    at = patch.origin + offset + start
                    reached = start + os.preadv(file.fileno(), [view[start:end]], at)
                    if offset + reached < min(offset + end, self.size):
                        raise OSError(errno.EIO, "ended early", str(patch.path))
                    view[reached:end] = _ZEROS[: end - reached]
        if self.hashes:
            bits = self.hashes.changed(index, bits, _buffer.pages)
        new = self._differing(index, bits) if bits else 0
        return Changes(bits, new, b"".join(view[start:end] for start, end in spans(new)))

    def _differing(self, index: int, bits: int) -> int:
        if not isinstance(self.base, Path):
            unknown = bits & self.base.get(index, 0)
            return unknown | differing(bits & ~unknown, _buffer.view, _ZEROS)
        with open(self.base, "rb") as file:
            file.seek(index * SEGMENT)
            return differing(bits, _buffer.view, file.read(SEGMENT).ljust(SEGMENT, b"\0"))


def data_pages(path: Path) -> Pages:
    """Those that are not holes."""
    with open(path, "rb", 0) as file:
        return pages_in(data_ranges(file.fileno()))


def write_out(delta: Delta, target: Path) -> None:
    """Makes a sparse file from a delta that has no base and no parent."""
    with open(target, "xb", 0) as file:
        for index in delta.segments():
            _, bits, joined = delta.read(index)
            rest = memoryview(joined)
            for start, end in spans(bits):
                write_all(file.fileno(), rest[: end - start], index * SEGMENT + start)
                rest = rest[end - start :]
        file.truncate(delta.size)
