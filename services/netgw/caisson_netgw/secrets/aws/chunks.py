"""Signs an `aws-chunked` body again. Only the signatures change, so its length stays.

A chunk's signature comes before its data, so one chunk is held at a time.
"""

import hashlib
import re
from collections.abc import Iterator

from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.aws.sigv4 import Signer
from caisson_netgw.secrets.held_body import Hold, slices

_HEADER = re.compile(rb"(([0-9A-Fa-f]{1,8});chunk-signature=)[0-9A-Fa-f]{64}\r\n")
_MAX_HEADER = 8 + len(";chunk-signature=") + 64 + 2
# Clients differ in how they end these lines, and in the blank ones between them.
_ENDING = re.compile(
    rb"([\r\n]*(?:[A-Za-z0-9-]+:[ -~]*[\r\n]+)*x-amz-trailer-signature: ?)[0-9A-Fa-f]{64}([\r\n]*)"
)
_MAX_ENDING = 4096


class ChunkSigner:
    def __init__(self, signer: Signer, hold: Hold, *, trailers: bool) -> None:
        self._signer = signer
        self._hold = hold
        self._trailers = trailers
        self._held = bytearray()
        # The chunk's header up to its signature, once that has been read, and its size.
        self._header = b""
        self._size = 0
        self._digest = hashlib.sha256()
        self._past_chunks = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if self._past_chunks:
                self._held += data[at:]
                if len(self._held) > _MAX_ENDING:
                    raise BadMessage("goes on for too long after its last aws-chunked chunk")
                return
            if not self._header:
                end = data.find(b"\n", at, at + _MAX_HEADER) + 1 or min(len(data), at + _MAX_HEADER)
                self._held += data[at:end]
                if self._held.endswith(b"\n") or len(self._held) >= _MAX_HEADER:
                    yield from self._begin_chunk()
            else:
                end = min(len(data), at + self._size + 2 - len(self._held))
                self._digest.update(data[at:end][: max(0, self._size - len(self._held))])
                self._held += data[at:end]
                if len(self._held) == self._size + 2:
                    if not self._held.endswith(b"\r\n"):
                        raise BadMessage("has an aws-chunked chunk that is longer than it says")
                    yield from self._end_chunk()
            at = end

    def end(self) -> bytes:
        ending = bytes(self._held)
        if self._past_chunks and not self._trailers and ending == b"\r\n":
            return ending
        if not (self._past_chunks and self._trailers and (found := _ENDING.fullmatch(ending))):
            raise BadMessage("does not end as an aws-chunked body must")
        pairs = [line.partition(b":") for line in found[1].splitlines()[:-1] if line]
        canonical = sorted(b"%s:%s\n" % (name.lower(), value.strip()) for name, _, value in pairs)
        return found[1] + self._signer.trailers(b"".join(canonical)) + found[2]

    def _begin_chunk(self) -> Iterator[bytes]:
        if not (found := _HEADER.fullmatch(bytes(self._held))):
            raise BadMessage("has an aws-chunked chunk with no size and signature")
        self._header, self._size, self._held = found[1], int(found[2], 16), bytearray()
        self._hold.resize(self._size)
        if not self._size:
            self._past_chunks = True
            yield from self._end_chunk()

    def _end_chunk(self) -> Iterator[bytes]:
        header = self._header + self._signer.chunk(self._digest.hexdigest().encode()) + b"\r\n"
        held, self._held = self._held, bytearray()
        self._header, self._digest = b"", hashlib.sha256()
        yield header
        yield from slices(held)
