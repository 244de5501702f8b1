"""Which blocks of an ext4 filesystem are free. See the kernel's Documentation/filesystems/ext4.

A guest wrote the bytes. If they lie, only that guest's own disk loses blocks.
"""

import struct
from collections.abc import Callable

from caisson_vmm.model.pages import PAGE, SEGMENT_PAGES, Pages

_GROUP_BLOCKS = 8 * PAGE
_GROUP_SEGMENTS = _GROUP_BLOCKS // SEGMENT_PAGES
_SEGMENT_BYTES = SEGMENT_PAGES // 8
_MAGIC = 0xEF53
_RECOVER, _META_BG, _64BIT = 0x4, 0x10, 0x80
_GDT_CSUM, _BIGALLOC, _METADATA_CSUM = 0x10, 0x200, 0x400
_BLOCK_UNINIT = 0x2


def without_free(pages: Pages, read: Callable[[int], bytes], blocks: int) -> Pages:
    """`read` gives one of the disk's `blocks` blocks. A layout that is not ours loses nothing."""
    first = read(0)[1024:] if blocks else bytes(1024)
    log_size, _, per_group = struct.unpack_from("<III", first, 0x18)
    (magic,) = struct.unpack_from("<H", first, 0x38)
    incompatible, read_only = struct.unpack_from("<II", first, 0x60)
    size = struct.unpack_from("<H", first, 0xFE)[0] if incompatible & _64BIT else 32
    if (
        (magic, log_size, per_group) != (_MAGIC, 2, _GROUP_BLOCKS)
        or size not in (32, 64)
        or incompatible & (_RECOVER | _META_BG)
        or read_only & _BIGALLOC
    ):
        return pages
    groups = -(-struct.unpack_from("<I", first, 0x4)[0] // _GROUP_BLOCKS)

    def bitmap_of(group: int) -> bytes | None:
        block, at = divmod(PAGE + group * size, PAGE)
        if group >= groups or block >= blocks:
            return None
        descriptor = read(block)[at : at + size]
        bitmap = int.from_bytes(descriptor[:4] + descriptor[0x20:0x24], "little")
        unwritten = read_only & (_GDT_CSUM | _METADATA_CSUM) and descriptor[0x12] & _BLOCK_UNINIT
        return None if unwritten or bitmap >= blocks else read(bitmap)

    used: Pages = {}
    last, bitmap = -1, None
    for index, bits in sorted(pages.items()):
        group, within = divmod(index, _GROUP_SEGMENTS)
        if group != last:
            last, bitmap = group, bitmap_of(group)
        if bitmap:
            at = within * _SEGMENT_BYTES
            bits &= int.from_bytes(bitmap[at : at + _SEGMENT_BYTES], "little")
        if bits:
            used[index] = bits
    return used
