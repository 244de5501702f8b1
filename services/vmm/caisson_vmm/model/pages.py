"""Sets of pages, held as one bit set for each 2 MiB segment of a file."""

from collections.abc import Iterable, Iterator

from caisson_proto.vmm.v1.storage_pb2 import Segment

PAGE = 4096
SEGMENT_PAGES = 512
SEGMENT = PAGE * SEGMENT_PAGES

Pages = dict[int, int]


def pages_in(ranges: Iterable[tuple[int, int]]) -> Pages:
    """Every page that one of these (start, end) byte ranges touches."""
    pages: Pages = {}
    for start, end in ranges:
        page, last = start // PAGE, -(-end // PAGE)
        while page < last:
            index, first = divmod(page, SEGMENT_PAGES)
            count = min(last - page, SEGMENT_PAGES - first)
            pages[index] = pages.get(index, 0) | ((1 << count) - 1) << first
            page += count
    return pages


def spans(bits: int) -> Iterator[tuple[int, int]]:
    """The (start, end) in bytes, within its segment, of each run of pages."""
    while bits:
        lowest = bits & -bits
        past = (bits + lowest) & ~bits
        yield (lowest.bit_length() - 1) * PAGE, (past.bit_length() - 1) * PAGE
        bits &= bits + lowest


def differing(bits: int, content: bytearray, base: bytes) -> int:
    """Those of the pages in which a segment is not the same as its base."""
    view = memoryview(content)
    for start, end in spans(bits):
        for offset in range(start, end, PAGE):
            if base.startswith(view[offset : offset + PAGE], offset):
                bits ^= 1 << offset // PAGE
    return bits


def to_segment(index: int, bits: int, digest: bytes) -> Segment:
    return Segment(index=index, pages=bits.to_bytes(SEGMENT_PAGES // 8, "little"), digest=digest)


def bits_of(segment: Segment) -> int:
    return int.from_bytes(segment.pages, "little")
