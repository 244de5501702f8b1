"""Checks a guest's image, since one that a model's API refuses can end a conversation. No I/O."""

import struct

MAX_BYTES = 3 << 20
MAX_SIDE = 8000

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = _PNG + b"\0\0\0\rIHDR"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_JPEG = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
# Baseline, extended and progressive frames.
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)


def is_image(start: bytes | bytearray) -> bool:
    return start.startswith((_PNG, _JPEG))


def media_type(data: bytes) -> str:
    """Raises `ValueError`, with the cause, unless it is a whole PNG or JPEG of a usable size."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; save a smaller one")
    try:
        if data.startswith(_PNG_HEADER) and data.endswith(_PNG_END):
            kind, sides = "image/png", struct.unpack_from(">II", data, len(_PNG_HEADER))
        elif data.startswith(_JPEG) and data.endswith(_JPEG_END):
            kind, sides = "image/jpeg", _jpeg_sides(data)
        else:
            raise ValueError("it is not a whole PNG or JPEG")
    except struct.error:
        raise ValueError("its header is damaged") from None
    if not all(0 < side <= MAX_SIDE for side in sides):
        raise ValueError(f"each side must be 1 to {MAX_SIDE} pixels; save a smaller one")
    return kind


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    offset = 2
    while True:
        mark, kind, length = struct.unpack_from(">BBH", data, offset)
        if mark != 0xFF:
            raise ValueError("its header is damaged")
        if kind in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, offset + 5)
        offset += 2 + length
