"""The guest's side of a request that the gateway signs for AWS.

An error about a signature quotes what was signed: in hexadecimal too, which hides the session token
from the redactor, and with the signature, which would work outside the gateway for some minutes.
"""

import hashlib
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress

from caisson_netgw.policy.refusal import failed
from caisson_netgw.protocols.http import Field, GuestSide, HttpRequest, HttpResponse, field
from caisson_netgw.proxy.interceptors.interface import GuestWrapper
from caisson_netgw.secrets.aws import requests
from caisson_netgw.secrets.aws.chunks import ChunkSigner
from caisson_netgw.secrets.aws.requests import Signing
from caisson_netgw.secrets.aws.sigv4 import Claim, Signer
from caisson_netgw.secrets.held_body import Hold, read_body, slices

_QUOTING_STATUSES = (400, 401, 403)
_MAX_ERROR_BYTES = 1 << 20
_QUOTED = re.compile(rb"(<(?:CanonicalRequestBytes|StringToSignBytes|SignatureProvided)>)[^<]*")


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


class WithoutSignature(GuestWrapper):
    """An error is searched whole. Any other response is only searched a piece at a time."""

    def __init__(self, guest: GuestSide, signature: bytes, hold: Hold) -> None:
        super().__init__(guest)
        self._signature = signature
        self._hold = hold
        self._error: HttpResponse | None = None
        self._body = bytearray()

    def respond(self, response: HttpResponse) -> None:
        response.reason = self._blanked(response.reason)
        response.set_fields(self._blanked_fields(response.fields))
        if response.status in _QUOTING_STATUSES and response.has_body:
            self._error = response
        else:
            self.guest.respond(response)

    async def write(self, data: bytes) -> None:
        if not self._error:
            await self.guest.write(self._blanked(data))
            return
        self._hold.resize(self._hold.size + len(data))
        self._body += data
        if len(self._body) > _MAX_ERROR_BYTES:
            raise failed(f"The host answered {self._error.status}, with over 1 MiB to search.")

    async def finish(self, trailers: list[Field]) -> None:
        if error := self._error:
            body = bytes(self._body)
            plain = _decoded(body, error)
            if (clean := _QUOTED.sub(rb"\1", self._blanked(plain))) != plain:
                body = clean
                error.drop(b"content-encoding", b"x-amz-crc32")
                error.set_length(len(body))
            self.guest.respond(error)
            if body:
                await self.guest.write(body)
        await self.guest.finish(self._blanked_fields(trailers))

    def _blanked(self, data: bytes) -> bytes:
        return data.replace(self._signature, b"0" * len(self._signature))

    def _blanked_fields(self, fields: list[Field]) -> list[Field]:
        return [
            field(name, self._blanked(value)) if self._signature in value else (name, value, line)
            for name, value, line in fields
        ]


def _decoded(body: bytes, error: HttpResponse) -> bytes:
    codings = [each for each in error.tokens(b"content-encoding") if each != b"identity"]
    if not codings:
        return body
    if codings in ([b"gzip"], [b"deflate"]):
        decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)
        with suppress(zlib.error):
            plain = decoder.decompress(body, _MAX_ERROR_BYTES)
            if decoder.eof and not decoder.unused_data:
                return plain
    raise failed(f"The host answered {error.status}, in a coding that is not searched.")
