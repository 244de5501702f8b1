"""Carries on a gzip or deflate stream whose start the guest already has."""

import zlib
from collections.abc import Iterator

from caisson_netgw.secrets.redact.decompress import BARE, CHECKSUMS, GZIP, ZLIB, Inflater


class Deflater:
    """Takes over from the host where `inflater` stands, which must be at a flush."""

    def __init__(self, inflater: Inflater) -> None:
        # In a member that the host began, the trailer must cover the host's share too.
        self._bits = inflater.bits if inflater.in_member else BARE
        self._checksum, self._size = inflater.checksum, inflater.size
        # Stored blocks refer to nothing before them, so the host's window does not matter.
        self._deflater = zlib.compressobj(0, wbits=BARE if inflater.in_member else inflater.bits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._checksum = CHECKSUMS[self._bits](data, self._checksum)
        self._size += len(data)
        yield self._deflater.compress(data) + self._deflater.flush(zlib.Z_SYNC_FLUSH)

    def end(self) -> bytes:
        trailers = {
            GZIP: self._checksum.to_bytes(4, "little") + (self._size % 2**32).to_bytes(4, "little"),
            ZLIB: self._checksum.to_bytes(4),
            BARE: b"",
        }
        return self._deflater.flush() + trailers[self._bits]
