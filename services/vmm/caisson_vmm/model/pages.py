"""Sets of pages, held as one bit set for each 2 MiB segment of a file."""

from collections.abc import Iterable, Iterator

PAGE = 4096
SEGMENT_PAGES = 512
SEGMENT = PAGE * SEGMENT_PAGES

Pages = dict[int, int]

_DIGITS = b"0" + b"1" * 255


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


def differing(bits: int, content: bytearray | memoryview, base: bytes) -> int:
    """Those of the pages in which a segment is not the same as its base."""
    view = memoryview(content)
    for start, end in spans(bits):
        for offset in range(start, end, PAGE):
            if base.startswith(view[offset : offset + PAGE], offset):
                bits ^= 1 << offset // PAGE
    return bits


def union(*sets: Pages) -> Pages:
    joined: Pages = {}
    for pages in sets:
        for index, bits in pages.items():
            joined[index] = joined.get(index, 0) | bits
    return joined


def common(one: Pages, other: Pages) -> Pages:
    return {index: both for index, bits in one.items() if (both := bits & other.get(index, 0))}


def without(one: Pages, other: Pages) -> Pages:
    return {index: rest for index, bits in one.items() if (rest := bits & ~other.get(index, 0))}


def byte_count(pages: Pages) -> int:
    return sum(bits.bit_count() for bits in pages.values()) * PAGE


def ranges_of(pages: Pages) -> Iterator[tuple[int, int]]:
    """The (start, end) in bytes of each run of pages within a segment, in order."""
    for index in sorted(pages):
        for start, end in spans(pages[index]):
            yield index * SEGMENT + start, index * SEGMENT + end


def pages_marked(marks: bytes, first: int) -> Pages:
    """From a byte for each page, 0 or 1, that begins with the page `first`."""
    pages: Pages = {}
    marks = bytes(first % SEGMENT_PAGES) + marks
    for index, start in enumerate(range(0, len(marks), SEGMENT_PAGES), first // SEGMENT_PAGES):
        if marks.find(1, start, start + SEGMENT_PAGES) >= 0:
            pages[index] = int(marks[start : start + SEGMENT_PAGES].translate(_DIGITS)[::-1], 2)
    return pages
