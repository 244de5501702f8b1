"""Redacts the length-prefixed messages of gRPC, gRPC-Web and Connect."""

from collections.abc import Callable, Iterator

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.decompress import decoders
from caisson_netgw.secrets.redact.filters import whole
from caisson_netgw.secrets.redact.matcher import SecretMatcher
from caisson_netgw.secrets.redact.stream import StreamRedactor

_PREFIX = 5
_COMPRESSED = 0x01
# The others mark the last message of Connect and of gRPC-Web.
_KNOWN_FLAGS = _COMPRESSED | 0x02 | 0x80
_MAX_MESSAGE = 8 * 1024 * 1024
_LARGE = 256 * 1024
_STEP = 128 * 1024
# What handling a message costs, whatever its size, in bytes' worth.
_OVERHEAD = 512


class GrpcRedactor:
    """Keeps lengths, as protobuf nests them, and holds nothing back once a message is whole.

    A compressed message that holds a value goes on uncompressed. Any other is left as it is.
    """

    def __init__(
        self, matcher: SecretMatcher, codings: list[bytes], count_large: Callable[[int], object]
    ) -> None:
        self._matcher = matcher
        self._count_large = count_large
        self._redactor = StreamRedactor(matcher, same_length=True)
        self._codings = codings
        self._prefix = b""
        self._left = 0
        self._compressed = bytearray()
        self._uncompressed_one = False

    @property
    def changed(self) -> bool:
        return self._uncompressed_one or self._redactor.changed

    @property
    def waiting(self) -> int:
        return len(self._prefix) + len(self._compressed) + self._redactor.waiting

    def feed(self, data: bytes) -> Iterator[bytes]:
        output = bytearray()
        at = messages = 0
        while at < len(data):
            if len(self._prefix) < _PREFIX:
                piece = data[at : at + _PREFIX - len(self._prefix)]
                output += self._take_prefix(piece)
            else:
                piece = data[at : at + self._left]
                self._left -= len(piece)
                (self._compressed if self._prefix[0] & _COMPRESSED else output).extend(piece)
            at += len(piece)
            if len(self._prefix) == _PREFIX and not self._left:
                prefix, self._prefix = self._prefix, b""
                messages += 1
                if prefix[0] & _COMPRESSED:
                    yield b"".join(self._redactor.feed(bytes(output))) + self._redactor.end()
                    output.clear()
                    yield from self._compressed_message(prefix)
            if len(output) + messages * _OVERHEAD >= _STEP:
                yield from self._redactor.feed(bytes(output))
                output.clear()
                messages = 0
        clean = b"".join(self._redactor.feed(bytes(output)))
        yield clean if self._prefix else clean + self._redactor.end()

    def end(self) -> bytes:
        if self._prefix:
            raise BadMessage("ends inside a gRPC message")
        return b""

    def _take_prefix(self, piece: bytes) -> bytes:
        self._prefix += piece
        if self._prefix[0] & ~_KNOWN_FLAGS:
            raise BadMessage("is not made of gRPC messages")
        if len(self._prefix) < _PREFIX:
            return b""
        self._left = int.from_bytes(self._prefix[1:])
        if not self._prefix[0] & _COMPRESSED:
            return self._prefix
        if self._left > _MAX_MESSAGE:
            raise _too_large()
        self._count_large(self._left > _LARGE)
        return b""

    def _compressed_message(self, prefix: bytes) -> Iterator[bytes]:
        message = bytes(self._compressed)
        self._compressed.clear()
        self._count_large(-(len(message) > _LARGE))
        if (plain := whole(decoders(self._codings), message, _MAX_MESSAGE)) is None:
            raise _too_large()
        if not (self._matcher.found_in(plain) or self._matcher.found_in(message)):
            del plain
            yield prefix + message
            return
        self._uncompressed_one = True
        yield bytes([prefix[0] & ~_COMPRESSED]) + len(plain).to_bytes(4)
        yield from self._redactor.feed(plain)
        yield self._redactor.end()


def _too_large() -> BadMessage:
    return BadMessage(f"has a compressed gRPC message of more than {_MAX_MESSAGE >> 20} MiB")
