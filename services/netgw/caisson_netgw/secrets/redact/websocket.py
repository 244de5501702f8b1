"""Redacts the WebSocket frames that a server sends (RFC 6455)."""

from collections.abc import Iterator

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.filters import BodyFilter
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import StreamRedactor

_FINAL = 0x80
_CONTROL = 0x08
_OPCODES = (0, 1, 2, 8, 9, 10)
_MAX_CONTROL = 125
# A larger frame is passed on in fragments.
_WHOLE_FRAME = 256 * 1024
_FRAMES_PER_STEP = 256


def frame(first_byte: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([first_byte, size]) + payload
    if size < 1 << 16:
        return bytes([first_byte, 126]) + size.to_bytes(2) + payload
    return bytes([first_byte, 127]) + size.to_bytes(8) + payload


class WebSocketRedactor(BodyFilter):
    def __init__(self, matcher: SecretMatcher) -> None:
        self._matcher = matcher
        self._redactor = StreamRedactor(matcher)
        self._buffer = bytearray()
        # Of the frame being read, if there is one.
        self._first_byte: int | None = None
        self._left = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        output = []
        while (first_byte := self._header()) is not None:
            if len(self._buffer) < min(self._left, _WHOLE_FRAME):
                break
            payload = bytes(self._buffer[: self._left])
            del self._buffer[: len(payload)]
            self._left -= len(payload)
            self._first_byte = first_byte & _FINAL if self._left else None
            output.append(self._redact(first_byte & ~_FINAL if self._left else first_byte, payload))
            if len(output) == _FRAMES_PER_STEP:
                yield b"".join(output)
                output.clear()
        yield b"".join(output)

    def _header(self) -> int | None:
        buffer = self._buffer
        if self._first_byte is None and len(buffer) >= 2:
            opcode, size = buffer[0] & ~_FINAL, buffer[1]
            if opcode not in _OPCODES or size > (_MAX_CONTROL if opcode & _CONTROL else 127):
                raise BadMessage("has a WebSocket frame that is masked, compressed or malformed")
            end = {126: 4, 127: 10}.get(size, 2)
            if len(buffer) >= end:
                self._first_byte = buffer[0]
                self._left = size if end == 2 else int.from_bytes(buffer[2:end])
                del buffer[:end]
        return self._first_byte

    def _redact(self, first_byte: int, payload: bytes) -> bytes:
        if first_byte & _CONTROL:
            clean = self._matcher.redact(payload)
            if len(clean) > _MAX_CONTROL:
                clean = self._matcher.redact(payload, same_length=True)
            return frame(first_byte, clean)
        clean = b"".join(self._redactor.feed(payload))
        return frame(first_byte, clean + self._redactor.end() if first_byte & _FINAL else clean)
