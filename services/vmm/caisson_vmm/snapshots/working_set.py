"""What a start read first, which the next one from that snapshot fetches ahead of need."""

from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest

from caisson_proto.vmm.v1.storage_pb2 import Segment, ServedFile, WorkingSet
from caisson_vmm.host import layout, served
from caisson_vmm.model.pages import SEGMENT_PAGES
from caisson_vmm.serving.files import File
from caisson_vmm.store.pieces import by_segment, chunk_size, pages_of

# Beyond this, guessing would delay the pages that the guest is waiting for.
_MAX_GUESSED_CHUNKS = 64
_MAX_SEGMENTS_READ_AHEAD = 64


def recorded(files: Mapping[str, File]) -> WorkingSet:
    """Blocks."""
    working_set = WorkingSet()
    for name, file in files.items():
        with suppress(FileNotFoundError, ValueError):
            if segments := array("I", (file.folder / served.TOUCHED).read_bytes()):
                working_set.files[name].segments.extend(segments)
    return working_set


def first_chunks(records: Mapping[str, ServedFile], working_set: WorkingSet) -> dict[bytes, int]:
    """The size of each chunk to fetch at once, by its name, in order. It is pure."""
    wanted = [
        _pieces_in(records[name], file.segments)
        for name, file in sorted(working_set.files.items())
        if name in records
    ]
    chunks = {
        piece.digest: chunk_size(piece)
        for piece in chain.from_iterable(zip_longest(*wanted))
        if piece is not None
    }
    if layout.MEMORY in working_set.files or not (memory := records.get(layout.MEMORY)):
        return chunks
    guessed = {piece.digest: chunk_size(piece) for piece in _pieces_in(memory, _guess(memory))}
    return dict(islice(guessed.items(), _MAX_GUESSED_CHUNKS)) | chunks


def to_read_ahead(
    memory: ServedFile, working_set: WorkingSet, cached: Container[bytes]
) -> list[range]:
    """Runs of the segments that a start needs first, and that need no fetching. It is pure."""
    known = working_set.files.get(layout.MEMORY)
    first = (known.segments if known else _guess(memory))[:_MAX_SEGMENTS_READ_AHEAD]
    missing = {piece.index for piece in _pieces_in(memory, first) if piece.digest not in cached}
    runs: list[range] = []
    for index in sorted(set(first) - missing):
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return runs


def _guess(memory: ServedFile) -> Sequence[int]:
    """The kernel and the agent are where a running guest has changed some pages, and not all."""
    pages = pages_of(memory.content.segments)
    return [index for index, bits in pages.items() if bits.bit_count() < SEGMENT_PAGES // 2]


def _pieces_in(record: ServedFile, indexes: Iterable[int]) -> list[Segment]:
    segments = by_segment([*record.content.segments, *record.base.segments])
    return [piece for index in indexes for piece in segments.get(index, ())]
