"""Decompression in bounded steps, so that a small body cannot become a large buffer."""

import zlib
from collections.abc import Callable, Iterator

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


def _corrupt() -> BadMessage:
    return BadMessage("has a compressed body that is corrupt or cut short")


class _Zlib:
    def __init__(self, *, gzip: bool) -> None:
        self._gzip = gzip
        self._inflater: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = True
        while more:
            if not self._inflater or self._inflater.eof:
                # Servers send `deflate` both with and without zlib's header.
                bits = 31 if self._gzip else 15 if data[0] & 0x0F == 8 else -15
                self._inflater = zlib.decompressobj(bits)
            inflater = self._inflater
            try:
                piece = inflater.decompress(data, _STEP)
            except zlib.error:
                raise _corrupt() from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            more = bool(data) or (len(piece) == _STEP and not inflater.eof)
            yield piece

    def end(self) -> bytes:
        if self._inflater and not self._inflater.eof:
            raise _corrupt()
        return b""


class _Brotli:
    def __init__(self) -> None:
        self._decoder = brotli.Decompressor()
        self._begun = False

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

    def feed(self, data: bytes) -> Iterator[bytes]:
        output = bytearray()
        at = 0
        while at < len(data):
            frame = self._frame = self._frame or self._context.decompressobj()
            piece = data[at : at + _ZSTD_INPUT]
            try:
                output += frame.decompress(piece)
            except zstandard.ZstdError:
                raise _corrupt() from None
            at += len(piece)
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


DECODERS: dict[bytes, Callable[[], BodyFilter]] = {
    b"gzip": lambda: _Zlib(gzip=True),
    b"x-gzip": lambda: _Zlib(gzip=True),
    b"deflate": lambda: _Zlib(gzip=False),
    b"br": _Brotli,
    b"zstd": _Zstd,
}
# Their senders choose a window of up to 16 MiB, where zlib's is 32 KiB.
LARGE_WINDOWS = frozenset({b"br", b"zstd"})


def decoders(codings: list[bytes]) -> list[BodyFilter]:
    """Undoes codings that are listed in the order in which they were applied."""
    applied = [coding for coding in codings if coding != b"identity"]
    if len(applied) > _MAX_STACKED or not DECODERS.keys() >= set(applied):
        raise BadMessage("has an encoding in which the gateway cannot look for secrets")
    return [DECODERS[coding]() for coding in reversed(applied)]
