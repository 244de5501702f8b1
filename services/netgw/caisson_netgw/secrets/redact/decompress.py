"""Decompression in bounded steps, so that a small body cannot become a large buffer."""

import copy
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import zstandard

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.redact.filters import BodyFilter

_STEP = 128 * 1024
_MAX_STACKED = 4
# zstandard cannot bound its output, and 4 bytes can stand for 128 KiB.
_ZSTD_INPUT = 128
# The most that RFC 9659 lets HTTP use.
_ZSTD_WINDOW = 8 * 1024 * 1024
GZIP, ZLIB, BARE = 31, 15, -15
CHECKSUMS = {GZIP: zlib.crc32, ZLIB: zlib.adler32, BARE: zlib.adler32}
# How a flush of deflate ends, and a stored block, which reads as one only where a block can start.
_SYNC = b"\0\0\xff\xff"
_PROBE = b"\0\x08\0\xf7\xff" + os.urandom(8)


def _corrupt() -> BadMessage:
    return BadMessage("has a compressed body that is corrupt or cut short")


class Decoder(BodyFilter, Protocol):
    @property
    def flushed(self) -> bool:
        """Whether the input so far is known to end with a block, and so tells nothing of more."""


class Inflater:
    """With `lenient`, what does not start as gzip is taken for plain bytes, as gzip -f takes it."""

    def __init__(self, *, gzip: bool, lenient: bool = False) -> None:
        self._gzip = gzip
        self._lenient = gzip and lenient
        self._plain = False
        self._inflater: zlib._Decompress | None = None
        self._last = b""
        # Of the member being read: zlib's `wbits`, and what its trailer will say.
        self.bits = GZIP if gzip else ZLIB
        self.checksum = self.size = 0

    @property
    def in_member(self) -> bool:
        return bool(self._inflater and not self._inflater.eof)

    @property
    def flushed(self) -> bool:
        if not self._inflater or self._inflater.eof:
            return not self._plain
        try:
            return self._last == _SYNC and self._inflater.copy().decompress(_PROBE) == _PROBE[5:]
        except zlib.error:
            return False

    def copy(self) -> "Inflater":
        twin = copy.copy(self)
        twin._inflater = self._inflater.copy() if self._inflater and self.in_member else None
        return twin

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._last = (self._last + data[-4:])[-4:]
        more = True
        while more:
            if not self._inflater or self._inflater.eof:
                self._plain |= self._lenient and data[0] != 0x1F
                if self._plain:
                    yield data
                    return
                # Servers send `deflate` both with and without zlib's header.
                self.bits = GZIP if self._gzip else ZLIB if data[0] & 0x0F == 8 else BARE
                self.checksum, self.size = int(self.bits == ZLIB), 0
                self._inflater = zlib.decompressobj(self.bits)
            inflater = self._inflater
            try:
                piece = inflater.decompress(data, _STEP)
            except zlib.error:
                raise _corrupt() from None
            self.checksum = CHECKSUMS[self.bits](piece, self.checksum)
            self.size += len(piece)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            more = bool(data) or (len(piece) == _STEP and not inflater.eof)
            yield piece

    def end(self) -> bytes:
        if self.in_member:
            raise _corrupt()
        return b""


class _Brotli:
    def __init__(self) -> None:
        self._decoder = brotli.Decompressor()
        self._begun = False

    @property
    def flushed(self) -> bool:
        """The library does not tell where a block ends."""
        return bool(self._decoder.is_finished())

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._begun = more = True
        while more:
            try:
                piece = self._decoder.process(data, output_buffer_limit=_STEP)
            except brotli.error:
                raise _corrupt() from None
            data = b""
            more = not self._decoder.is_finished() and (
                bool(piece) or not self._decoder.can_accept_more_data()
            )
            yield piece

    def end(self) -> bytes:
        if self._begun and not self._decoder.is_finished():
            raise _corrupt()
        return b""


class _Zstd:
    def __init__(self) -> None:
        self._context = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._frame: zstandard.ZstdDecompressionObj | None = None
        self.flushed = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        output = bytearray()
        at = 0
        while at < len(data):
            frame = self._frame = self._frame or self._context.decompressobj()
            # The last byte goes alone: a compressed block gives nothing until it is whole.
            piece = data[at : max(at + 1, min(at + _ZSTD_INPUT, len(data) - 1))]
            try:
                output += (decoded := frame.decompress(piece))
            except zstandard.ZstdError:
                raise _corrupt() from None
            at += len(piece)
            self.flushed = bool(decoded) or frame.eof
            if frame.eof:
                at -= len(frame.unused_data)
                self._frame = None
            while len(output) >= _STEP:
                yield bytes(output[:_STEP])
                del output[:_STEP]
        yield bytes(output)

    def end(self) -> bytes:
        if self._frame:
            raise _corrupt()
        return b""


DECODERS: dict[bytes, Callable[[bool], Decoder]] = {
    b"gzip": lambda lenient: Inflater(gzip=True, lenient=lenient),
    b"x-gzip": lambda lenient: Inflater(gzip=True, lenient=lenient),
    b"deflate": lambda _: Inflater(gzip=False),
    b"br": lambda _: _Brotli(),
    b"zstd": lambda _: _Zstd(),
}
# Their senders choose a window of up to 16 MiB, where zlib's is 32 KiB.
LARGE_WINDOWS = frozenset({b"br", b"zstd"})
# Object stores give back whatever label an uploader set. These stand for no coding.
_NO_CODING = frozenset(b"identity aws-chunked none binary 7bit 8bit utf-8 utf8".split())


def applied(labels: list[bytes]) -> list[bytes]:
    return [label for label in labels if label not in _NO_CODING]


def decoders(labels: list[bytes], *, lenient: bool = False) -> list[Decoder]:
    """Undoes codings that are listed in the order in which they were applied."""
    codings = applied(labels)
    if len(codings) > _MAX_STACKED or not DECODERS.keys() >= set(codings):
        raise BadMessage("has an encoding in which the gateway cannot look for secrets")
    return [DECODERS[coding](lenient) for coding in reversed(codings)]
