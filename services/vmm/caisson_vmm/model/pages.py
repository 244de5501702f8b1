"""Sets of pages, held as one bit set for each 2 MiB window of a file."""

from collections.abc import Iterable, Iterator

from caisson_proto.vmm.v1.storage_pb2 import Window

PAGE = 4096
WINDOW_PAGES = 512
WINDOW = PAGE * WINDOW_PAGES

Pages = dict[int, int]


def pages_in(ranges: Iterable[tuple[int, int]]) -> Pages:
    """Every page that one of these (start, end) byte ranges touches."""
    pages: Pages = {}
    for start, end in ranges:
        page, last = start // PAGE, -(-end // PAGE)
        while page < last:
            index, first = divmod(page, WINDOW_PAGES)
            count = min(last - page, WINDOW_PAGES - first)
            pages[index] = pages.get(index, 0) | ((1 << count) - 1) << first
            page += count
    return pages


def spans(bits: int) -> Iterator[tuple[int, int]]:
    """The (start, end) in bytes, within its window, of each run of pages."""
    while bits:
        lowest = bits & -bits
        past = (bits + lowest) & ~bits
        yield (lowest.bit_length() - 1) * PAGE, (past.bit_length() - 1) * PAGE
        bits &= bits + lowest


def differing(bits: int, content: bytearray, base: bytes) -> int:
    """Those of the pages in which a window is not the same as its base."""
    view = memoryview(content)
    for start, end in spans(bits):
        for offset in range(start, end, PAGE):
            if base.startswith(view[offset : offset + PAGE], offset):
                bits ^= 1 << offset // PAGE
    return bits


def to_window(index: int, bits: int, digest: bytes) -> Window:
    return Window(index=index, pages=bits.to_bytes(WINDOW_PAGES // 8, "little"), digest=digest)


def bits_of(window: Window) -> int:
    return int.from_bytes(window.pages, "little")
