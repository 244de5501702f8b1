"""The guest's side of a request that the gateway signs for AWS."""

import hashlib
import time
from collections.abc import Iterator

from caisson_netgw.protocols.http import GuestSide, HttpRequest
from caisson_netgw.proxy.interceptors.interface import GuestWrapper
from caisson_netgw.secrets.aws import requests
from caisson_netgw.secrets.aws.chunks import ChunkSigner
from caisson_netgw.secrets.aws.requests import Signing
from caisson_netgw.secrets.aws.sigv4 import Claim, Signer
from caisson_netgw.secrets.held_body import Hold, read_body, slices


class SignedBody(GuestWrapper):
    def __init__(self, guest: GuestSide, hold: Hold) -> None:
        super().__init__(guest)
        self.signature = b""
        self._hold = hold
        self._payload_hash = b""
        self._pieces: Iterator[bytes] = iter(())
        self._chunks: ChunkSigner | None = None

    async def prepare(self, request: HttpRequest, claim: Claim) -> None:
        """Only S3's clients say what the body's hash is. For the others, it is read first."""
        if (declared := requests.declared_hash(request, claim)) is not None:
            self._payload_hash = declared
            return
        digest = hashlib.sha256()
        self._pieces = slices(await read_body(self.guest, request, self._hold, digest.update))
        self._payload_hash = digest.hexdigest().encode()

    def sign(self, request: HttpRequest, signing: Signing) -> HttpRequest:
        assert signing.secret.aws_key
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()).encode()
        signer = Signer(signing.secret.aws_key, signing.claim, now)
        signed = signer.request(request, self._payload_hash)
        self.signature = signer.latest
        if self._payload_hash in (requests.SIGNED_CHUNKS, requests.SIGNED_TRAILERS):
            trailers = self._payload_hash == requests.SIGNED_TRAILERS
            self._chunks = ChunkSigner(signer, self._hold, trailers=trailers)
        return signed

    async def read(self) -> bytes:
        while not (piece := next(self._pieces, b"")):
            data = await self.guest.read()
            if not self._chunks:
                return data
            if not data:
                chunks, self._chunks = self._chunks, None
                return chunks.end()
            self._pieces = self._chunks.feed(data)
        return piece
