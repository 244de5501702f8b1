"""What is sent on a link."""

import struct
from enum import IntEnum
from typing import NamedTuple

# Of a message, as in gRPC.
MAX_BODY = 4 << 20
# The call's number, the kind, the count of descriptors, and the lengths of the method and the body.
_HEADER = struct.Struct("<QBBBI")


class BadFrame(ValueError):
    pass


class Kind(IntEnum):
    CALL = 0
    ANSWER = 1
    ERROR = 2
    CANCEL = 3


class Frame(NamedTuple):
    number: int
    kind: int
    body: bytes = b""
    method: bytes = b""
    descriptors: int = 0

    def encode(self) -> bytes:
        sizes = self.descriptors, len(self.method), len(self.body)
        return b"".join((_HEADER.pack(self.number, self.kind, *sizes), self.method, self.body))


def take_frame(buffer: bytearray) -> Frame | None:
    """Removes the first frame, once all of it is there."""
    if len(buffer) < _HEADER.size:
        return None
    number, kind, descriptors, method_size, body_size = _HEADER.unpack_from(buffer)
    if kind > Kind.CANCEL or body_size > MAX_BODY:
        raise BadFrame("a frame is too large, or of no known kind")
    start = _HEADER.size + method_size
    if len(buffer) < (end := start + body_size):
        return None
    method, body = bytes(buffer[_HEADER.size : start]), bytes(buffer[start:end])
    del buffer[:end]
    return Frame(number, kind, body, method, descriptors)
