"""Reads and writes one served file: chunks from the cache, under the pages that it has written."""

import os
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from caisson_vmm.host import served
from caisson_vmm.host.sparse import data_ranges, punch, write_all
from caisson_vmm.model.pages import PAGE, SEGMENT, SEGMENT_PAGES, pages_in, pages_marked, without
from caisson_vmm.pager.traffic import Traffic
from caisson_vmm.pager.writeback import HostDisk, Writeback
from caisson_vmm.store.pieces import by_segment, extents

# Fills a buffer from an offset in the named chunk. It may wait for a long time.
ReadChunk = Callable[[bytes, memoryview, int], None]

_ZEROS = memoryview(bytes(SEGMENT))


class Content:
    def __init__(self, folder: Path) -> None:
        record = served.read_record(folder)
        self._size = record.content.size
        self._pieces = by_segment([*record.content.segments, *record.base.segments])
        self._has_data = record.writable or record.has_data
        # Never closed, so that they last for as long as any thread has this object.
        self._data = (folder / served.DATA).open("r+b" if record.writable else "rb", 0)
        self._touched: set[int] = set()
        self._log = (folder / served.TOUCHED).open("ab", 0)
        self._log_until = 0 if self._log.tell() else time.monotonic() + served.RECORDING_SECONDS

    @property
    def size(self) -> int:
        return self._size

    def read(self, offset: int, into: memoryview, read_chunk: ReadChunk) -> None:
        # Before the data, since a writer marks a page only once its data is there.
        runs = list(self._stored_runs(offset, offset + len(into)))
        if runs and time.monotonic() < self._log_until:
            self._note({start // SEGMENT for _, start, _, _ in runs})
        if sum(end - start for _, start, end, _ in runs) < len(into):
            if self._has_data:
                os.preadv(self._data.fileno(), [into], offset)
            else:
                into[:] = _ZEROS[: len(into)]
        for name, start, end, at in runs:
            read_chunk(name, into[start - offset : end - offset], at)

    def _note(self, segments: set[int]) -> None:
        if new := segments - self._touched:
            self._touched |= new
            with suppress(OSError):  # It is only a hint.
                self._log.write(array("I", new))

    def _own(self, first: int, count: int) -> bytes:
        return b""

    def _stored_runs(self, low: int, high: int) -> Iterator[tuple[bytes, int, int, int]]:
        """Each chunk's name, the start and end in the file, and the start in the chunk."""
        if not self._pieces:
            return
        first = low // PAGE
        own = pages_marked(self._own(first, -(-high // PAGE) - first), first)
        for index, bits in without(pages_in([(low, high)]), own).items():
            origin = index * SEGMENT
            for piece in self._pieces.get(index, ()):
                for start, end, at in extents(piece, bits):
                    begin = max(origin + start, low)
                    yield piece.digest, begin, min(origin + end, high), at + begin - origin - start


class Drive(Content):
    """The kernel sends one write at a time for each file."""

    def __init__(self, folder: Path, disk: HostDisk) -> None:
        super().__init__(folder)
        self.traffic = Traffic(folder / served.TRAFFIC)
        self.writeback = Writeback(folder / served.DATA, disk)
        names = (served.own_name(), served.DURABLE, served.CHANGED, served.WRITTEN)
        self._files = [(folder / name).open("r+b", 0) for name in names]
        self._owned, self._durable, self._changed, self._counter = (f.fileno() for f in self._files)
        self._written = int.from_bytes(os.pread(self._counter, 8, 0), "little")
        self._flushing = threading.Lock()
        self._marking = threading.Lock()
        # The segments whose marks may not be durable.
        marked = ((start * PAGE, end * PAGE) for start, end in data_ranges(self._owned))
        self._unflushed = pages_in(marked).keys() & self._pieces.keys()

    @property
    def size(self) -> int:
        """The vmm may have lengthened it."""
        return os.fstat(self._data.fileno()).st_size

    def write(self, offset: int, data: memoryview, read_chunk: ReadChunk) -> None:
        start, end = offset // PAGE * PAGE, min(-(-(offset + len(data)) // PAGE) * PAGE, self.size)
        if end - start != len(data):
            whole = memoryview(bytearray(end - start))
            self.read(start, whole, read_chunk)
            whole[offset - start : offset - start + len(data)] = data
            data = whole
        write_all(self._data.fileno(), data, start)
        self._mark(start, end)
        self._written += end - start
        os.pwrite(self._counter, self._written.to_bytes(8, "little"), 0)

    def discard(self, offset: int, length: int, read_chunk: ReadChunk) -> None:
        end = offset + length
        first = min(-(-offset // PAGE) * PAGE, end)
        last = max(end // PAGE * PAGE, first)
        for low, high in ((offset, first), (last, end)):
            if low < high:
                self.write(low, _ZEROS[: high - low], read_chunk)
        if first < last:
            punch(self._data.fileno(), first, last - first)
            self._mark(first, last)

    def flush(self) -> None:
        """A mark becomes durable only after the data that it stands for."""
        with self._flushing:
            with self._marking:
                segments, self._unflushed = self._unflushed, set()
            try:
                marks = {
                    first: own
                    for first in (index * SEGMENT_PAGES for index in segments)
                    if (own := self._own(first, SEGMENT_PAGES))
                    != os.pread(self._durable, len(own), first)
                }
                os.fdatasync(self._data.fileno())
                for first, own in marks.items():
                    write_all(self._durable, own, first)
                if segments:
                    os.fdatasync(self._durable)
            except OSError:
                with self._marking:
                    self._unflushed |= segments
                raise

    def _own(self, first: int, count: int) -> bytes:
        return os.pread(self._owned, count, first)

    def _mark(self, start: int, end: int) -> None:
        marks = b"\1" * -(-(end - start) // PAGE)
        if stored := [i for i in range(start // SEGMENT, -(-end // SEGMENT)) if i in self._pieces]:
            write_all(self._owned, marks, start // PAGE)
            with self._marking:
                self._unflushed.update(stored)
        write_all(self._changed, marks, start // PAGE)
