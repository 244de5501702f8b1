"""Redacts the WebSocket frames that a server sends (RFC 6455)."""

from collections import deque
from collections.abc import Iterator

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.filters import BodyFilter
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import StreamRedactor

_FINAL = 0x80
_CONTROL = 0x08
_OPCODES = (0, 1, 2, 8, 9, 10)
_MAX_CONTROL = 125
# A larger frame is passed on as it comes.
_WHOLE_FRAME = 256 * 1024
_FRAMES_PER_STEP = 256
_MAX_QUEUED = 4096


def frame(first_byte: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([first_byte, size]) + payload
    if size < 1 << 16:
        return bytes([first_byte, 126]) + size.to_bytes(2) + payload
    return bytes([first_byte, 127]) + size.to_bytes(8) + payload


class WebSocketRedactor(BodyFilter):
    """Frames go on as they came, each once the bytes after it show that it starts no value.

    A message that holds a value is framed afresh. But once a frame too large to wait has begun, its
    message keeps its lengths, and a placeholder is cut or padded to fit.
    """

    def __init__(self, matcher: SecretMatcher) -> None:
        self._matcher = matcher
        self._redactor = StreamRedactor(matcher)
        self._input = bytearray()
        # Of the frame being read, if there is one.
        self._header = b""
        self._left = 0
        # The headers not yet passed on, each with the payload that it is owed, and those payloads
        # as far as they are clean. A control frame is there whole, and is owed nothing.
        self._queue: deque[tuple[bytes, int]] = deque()
        self._clean = bytearray()
        self._output = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._input += data
        frames = 0
        while (self._header or self._read_header()) and self._read_payload():
            frames += 1
            if len(self._queue) > _MAX_QUEUED + self._matcher.reach:
                raise BadMessage("has too many WebSocket frames that carry nothing")
            if frames % _FRAMES_PER_STEP == 0:
                yield self._take_output()
        if self._queue and self._queue[0][0]:
            self._let_control_frames_by()
        yield self._take_output()

    @property
    def _reframing(self) -> bool:
        return self._redactor.changed and not self._redactor.same_length

    def _read_header(self) -> bool:
        data = self._input
        if len(data) < 2:
            return False
        opcode, size = data[0] & ~_FINAL, data[1]
        if opcode not in _OPCODES or size > (_MAX_CONTROL if opcode & _CONTROL else 127):
            raise BadMessage("has a WebSocket frame that is masked, compressed or malformed")
        end = {126: 4, 127: 10}.get(size, 2)
        if len(data) < end:
            return False
        self._header = bytes(data[:end])
        self._left = size if end == 2 else int.from_bytes(data[2:end])
        del data[:end]
        if not opcode & _CONTROL:
            self._queue.append((self._header, self._left))
            if self._left > _WHOLE_FRAME and not self._reframing:
                self._redactor.same_length = True
        return True

    def _read_payload(self) -> bool:
        """Returns whether the frame has ended."""
        first_byte = self._header[0]
        if len(self._input) < min(self._left, _WHOLE_FRAME):
            return False
        payload = bytes(self._input[: self._left])
        del self._input[: len(payload)]
        self._left -= len(payload)
        ends_message = first_byte & (_FINAL | _CONTROL) == _FINAL and not self._left
        if first_byte & _CONTROL:
            self._queue.append((self._control_frame(first_byte, payload), 0))
        else:
            self._clean += b"".join(self._redactor.feed(payload))
            self._clean += self._redactor.end() if ends_message else b""
        if self._reframing:
            self._reframe(ends_message)
        else:
            self._pass_frames()
        if ends_message:
            self._redactor = StreamRedactor(self._matcher)
        if not self._left:
            self._header = b""
        return not self._left

    def _pass_frames(self) -> None:
        while self._queue:
            header, owed = self._queue[0]
            if owed > len(self._clean) and not self._redactor.same_length:
                return
            payload = self._clean[:owed]
            del self._clean[:owed]
            self._output += header + payload
            if owed > len(payload):
                self._queue[0] = (b"", owed - len(payload))
                return
            self._queue.popleft()

    def _reframe(self, final: bool) -> None:
        """Sends all that is clean as one frame, in place of those that wait."""
        opcodes = [header[0] & ~_FINAL for header, _ in self._queue if not header[0] & _CONTROL]
        self._let_control_frames_by()
        self._queue.clear()
        if self._clean or opcodes or final:
            self._output += frame(_FINAL * final | max(opcodes, default=0), bytes(self._clean))
            self._clean.clear()

    def _let_control_frames_by(self) -> None:
        """A ping must not wait for the rest of a message, as the host may wait for its answer."""
        self._output += b"".join(each for each, _ in self._queue if each[0] & _CONTROL)
        self._queue = deque(each for each in self._queue if not each[0][0] & _CONTROL)

    def _control_frame(self, first_byte: int, payload: bytes) -> bytes:
        clean = self._matcher.redact(payload)
        if len(clean) > _MAX_CONTROL:
            clean = self._matcher.redact(payload, same_length=True)
        return frame(first_byte, clean)

    def _take_output(self) -> bytes:
        output = bytes(self._output)
        self._output.clear()
        return output
