"""Which chunk holds which page of a stored file. These functions are pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from caisson_proto.vmm.v1.storage_pb2 import Segment, StoredFile
from caisson_vmm.model.pages import PAGE, SEGMENT_PAGES, Pages, spans

# A read of one segment may have to fetch so many chunks.
MAX_PIECES = 8


def _to_bytes(bits: int) -> bytes:
    return bits.to_bytes(SEGMENT_PAGES // 8, "little").rstrip(b"\0")


def bits_of(piece: Segment) -> int:
    """The pages that it gives its file."""
    return int.from_bytes(piece.pages, "little") & ~int.from_bytes(piece.replaced, "little")


def chunk_size(piece: Segment) -> int:
    return (piece.chunk_pages or int.from_bytes(piece.pages, "little").bit_count()) * PAGE


def chunks_in(*files: StoredFile) -> dict[bytes, int]:
    """The size of each chunk's content, by its name."""
    return {piece.digest: chunk_size(piece) for file in files for piece in file.segments}


def pages_of(pieces: Iterable[Segment]) -> Pages:
    pages: Pages = {}
    for piece in pieces:
        pages[piece.index] = pages.get(piece.index, 0) | bits_of(piece)
    return pages


def by_segment(pieces: Iterable[Segment]) -> dict[int, list[Segment]]:
    grouped = defaultdict(list)
    for piece in pieces:
        grouped[piece.index].append(piece)
    return dict(grouped)


def pieces_of(name: bytes, parts: Sequence[tuple[int, int]]) -> list[Segment]:
    """Of a chunk that holds these pages, each a segment's index and bits, in this order."""
    pieces, first, total = [], 0, sum(bits.bit_count() for _, bits in parts)
    for index, bits in parts:
        pages = _to_bytes(bits)
        pieces.append(
            Segment(index=index, pages=pages, digest=name, first=first, chunk_pages=total)
        )
        first += bits.bit_count()
    return pieces


def extents(piece: Segment, wanted: int = -1) -> Iterator[tuple[int, int, int]]:
    """Each run of its wanted pages: its start and end in the segment, and start in the chunk."""
    held = int.from_bytes(piece.pages, "little")
    for start, end in spans(bits_of(piece) & wanted):
        before = (held & (1 << start // PAGE) - 1).bit_count()
        yield start, end, (piece.first + before) * PAGE


def overlaid(
    size: int, lower: Iterable[Segment], upper: Sequence[Segment], cleared: Pages | None = None
) -> StoredFile:
    """The lower pieces, less the pages that are cleared or that the upper ones have, and those."""
    covered, cleared, pieces = pages_of(upper), cleared or {}, [*upper]
    for piece in lower:
        if not (gone := covered.get(piece.index, 0) | cleared.get(piece.index, 0)):
            pieces.append(piece)
        elif left := bits_of(piece) & ~gone:
            pieces.append(copy := Segment())
            copy.CopyFrom(piece)
            copy.replaced = _to_bytes(int.from_bytes(piece.pages, "little") & ~left)
    return StoredFile(size=size, segments=sorted(pieces, key=lambda piece: piece.index))


def to_compact(file: StoredFile) -> list[Segment]:
    """The pieces to store again, so that a chain of saves neither wastes space nor slows reads.

    They are those of chunks that are mostly replaced, and the smallest of a segment with too many.
    """
    used: Counter[bytes] = Counter()
    for piece in file.segments:
        used[piece.digest] += bits_of(piece).bit_count() * PAGE

    def is_sparse(piece: Segment) -> bool:
        return 2 * used[piece.digest] < chunk_size(piece)

    chosen = []
    for pieces in by_segment(file.segments).values():
        sparse, rest = split(pieces, is_sparse)
        chosen += sparse
        if len(rest) + bool(sparse) > MAX_PIECES:
            chosen += sorted(rest, key=lambda piece: bits_of(piece).bit_count())[: -MAX_PIECES // 2]
    return chosen


def split(
    pieces: Iterable[Segment], test: Callable[[Segment], bool]
) -> tuple[list[Segment], list[Segment]]:
    """Those that pass, and the others."""
    passed: list[Segment] = []
    failed: list[Segment] = []
    for piece in pieces:
        (passed if test(piece) else failed).append(piece)
    return passed, failed
