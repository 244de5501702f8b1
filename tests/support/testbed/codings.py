"""Compresses as a server does that streams: with a flush after each piece."""

import zlib

import brotli
import zstandard

FLUSHING = ["gzip", "deflate", "br", "zstd"]


def flushed(coding, pieces, mode=zlib.Z_SYNC_FLUSH):
    """One result for each piece, and then the stream's end."""
    if coding == "br":
        stream = brotli.Compressor(quality=5)
        yield from (stream.process(piece) + stream.flush() for piece in pieces)
        yield stream.finish()
        return
    if coding == "zstd":
        stream, mode = zstandard.ZstdCompressor().compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        stream = zlib.compressobj(wbits=31 if coding == "gzip" else 15)
    yield from (stream.compress(piece) + stream.flush(mode) for piece in pieces)
    yield stream.flush()
