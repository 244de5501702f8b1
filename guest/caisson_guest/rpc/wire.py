"""The frames and flow control of the connection between the vmm and the agent. No I/O.

Each side first sends HELLO. The host then starts calls, each on a stream with a new, higher number:

    host:   OPEN (method, request)   [MESSAGE ... END, in an upload]   [CANCEL]
    guest:  MESSAGE ...   END (empty, or an Error)

The guest's END closes a stream, and is also the answer to CANCEL. Each direction of each stream
has its own window, which CREDIT refills as messages are consumed, so a reader that stalls stops
only its own stream.

Agents live on in snapshots, so nothing here may change within a VERSION. New methods and fields
need no new version; for anything else, the host goes on speaking the version that HELLO names.
"""

import struct
from collections import deque
from typing import NamedTuple

VERSION = 1

HELLO, OPEN, MESSAGE, END, CANCEL, CREDIT = range(1, 7)

MAX_GUEST_PAYLOAD = 512 * 1024
MAX_HOST_PAYLOAD = 4 * 1024 * 1024
MAX_BATCH_ITEMS = 1024
WINDOW = 512 * 1024
# Charged for each message, so that a window bounds the number of messages as well as their bytes.
MESSAGE_OVERHEAD = 256
MIN_CREDIT = WINDOW // 4

_HEADER = struct.Struct("!BII")
HEADER_BYTES = _HEADER.size
_SMALL_PIECE = 4096
_NUMBER = struct.Struct("!I")
_MAGIC = b"caisson"


class ProtocolError(Exception):
    """The peer broke the protocol."""


class Frame(NamedTuple):
    kind: int
    stream: int
    payload: bytes


def encode(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return encode_header(kind, stream, len(payload)) + payload


def encode_header(kind: int, stream: int, size: int) -> bytes:
    return _HEADER.pack(kind, stream, size)


def encode_hello() -> bytes:
    return encode(HELLO, 0, _MAGIC + _NUMBER.pack(VERSION))


def parse_hello(frame: Frame) -> int:
    """Gives the peer's version."""
    if (frame.kind, frame.stream, frame.payload[: -_NUMBER.size]) != (HELLO, 0, _MAGIC):
        raise ProtocolError("it did not begin with a greeting")
    return int.from_bytes(frame.payload[-_NUMBER.size :])


def encode_open(stream: int, method: str, request: bytes) -> bytes:
    return encode(OPEN, stream, method.encode() + b"\0" + request)


def parse_open(payload: bytes) -> tuple[str, bytes]:
    method, _, request = payload.partition(b"\0")
    return method.decode(errors="replace"), request


class Decoder:
    """Turns bytes into frames, refusing a bad one by its header alone."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._pieces: deque[bytes | memoryview] = deque()
        self._size = 0
        self._header: tuple[int, int, int] | None = None

    @property
    def missing(self) -> int:
        """The bytes that the frame under way lacks, once `next_frame` has seen its header."""
        return self._header[2] - self._size if self._header else 0

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        # A peer that sends a byte at a time must not cost an object for each.
        if self._pieces and len(self._pieces[-1]) + len(data) <= _SMALL_PIECE:
            data = b"".join((self._pieces.pop(), data))
        self._pieces.append(data)

    def next_frame(self) -> Frame | None:
        if self._header is None:
            if self._size < _HEADER.size:
                return None
            self._header = _HEADER.unpack(self._take(_HEADER.size))
        kind, stream, length = self._header
        if not HELLO <= kind <= CREDIT:
            raise ProtocolError(f"it sent a frame of unknown kind {kind}")
        if length > self._max_payload:
            raise ProtocolError(f"it sent a frame of {length} bytes")
        if self._size < length:
            return None
        self._header = None
        return Frame(kind, stream, self._take(length))

    def _take(self, count: int) -> bytes:
        """Copies nothing if they were fed as one piece."""
        self._size -= count
        taken = []
        while count:
            piece = self._pieces.popleft()
            if len(piece) > count:
                view = memoryview(piece)
                self._pieces.appendleft(view[count:])
                piece = view[:count]
            taken.append(piece)
            count -= len(piece)
        return b"".join(taken)


class SendWindow:
    """A message of any allowed size may be sent while some of the window is left."""

    def __init__(self) -> None:
        self._left = WINDOW

    @property
    def is_open(self) -> bool:
        return self._left > 0

    def spend(self, *parts: bytes) -> None:
        """For one message."""
        self._left -= sum(map(len, parts)) + MESSAGE_OVERHEAD

    def credit(self, payload: bytes) -> None:
        amount = int.from_bytes(payload) if len(payload) == _NUMBER.size else 0
        if not MIN_CREDIT <= amount <= WINDOW - self._left:
            raise ProtocolError("it gave credit that was not due")
        self._left += amount


class ReceiveWindow:
    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._left = WINDOW
        self._owed = 0

    def arrive(self, payload: bytes) -> None:
        if self._left <= 0:
            raise ProtocolError("it sent more than its window allows")
        self._left -= len(payload) + MESSAGE_OVERHEAD

    def consume(self, payload: bytes) -> bytes | None:
        """Gives a CREDIT frame to send, once enough is owed."""
        self._owed += len(payload) + MESSAGE_OVERHEAD
        if self._owed < MIN_CREDIT:
            return None
        amount, self._owed = self._owed, 0
        self._left += amount
        return encode(CREDIT, self._stream, _NUMBER.pack(amount))
