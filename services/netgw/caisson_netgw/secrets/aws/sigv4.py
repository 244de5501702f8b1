"""Reads the signature that a guest made, and makes the real one. No I/O and no clock."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from caisson_netgw.policy.refusal import malformed
from caisson_netgw.protocols.http import HOP_BY_HOP, HttpRequest, field
from caisson_proto.vault.v1.gateway_pb2 import AwsKey

ALGORITHM = b"AWS4-HMAC-SHA256"
UNSIGNED = b"UNSIGNED-PAYLOAD"
EMPTY_HASH = hashlib.sha256().hexdigest().encode()
_CREDENTIAL = rb"(\w{1,128})/[0-9]{8}/([\w.-]{0,64})/([\w.-]{1,64})/aws4_request"
_AUTHORIZATION = re.compile(
    ALGORITHM + rb" +Credential=" + _CREDENTIAL + rb", *SignedHeaders=([^ ,]+), *Signature=\w+"
)
_PRESIGNED = re.compile(_CREDENTIAL)
_PRESIGNING = {
    *(b"x-amz-algorithm", b"x-amz-credential", b"x-amz-date", b"x-amz-expires"),
    *(b"x-amz-security-token", b"x-amz-signature", b"x-amz-signedheaders"),
}
# These sign a path as it is. The others tidy it, and encode it a second time.
_S3 = (b"s3", b"s3-object-lambda", b"s3-outposts", b"s3express")
# Either version of HTTP may change these on the way out.
_NEVER_SIGNED = HOP_BY_HOP | {b"authorization", b"content-length", b"cookie", b"expect", b"te"}
_REPLACED = (b"authorization", b"x-amz-date", b"x-amz-security-token")


class Claim(NamedTuple):
    """What a guest's signature says of itself. Whether it is right does not matter."""

    key_id: bytes
    region: bytes
    service: bytes
    signed_headers: frozenset[bytes]
    presigned: bool

    @property
    def is_s3(self) -> bool:
        return self.service in _S3


def read_claim(request: HttpRequest) -> Claim | None:
    if header := request.values.get(b"authorization"):
        if not (found := _AUTHORIZATION.fullmatch(header)):
            return None
        return Claim(found[1], found[2], found[3], frozenset(found[4].lower().split(b";")), False)
    query = dict(parameters(request.target))
    found = _PRESIGNED.fullmatch(query.get(b"X-Amz-Credential", b""))
    if not found or query.get(b"X-Amz-Algorithm") != ALGORITHM:
        return None
    signed = frozenset(query.get(b"X-Amz-SignedHeaders", b"").lower().split(b";"))
    return Claim(found[1], found[2], found[3], signed, True)


def parameters(target: bytes) -> list[tuple[bytes, bytes]]:
    pairs = (pair.partition(b"=") for pair in target.partition(b"?")[2].split(b"&") if pair)
    return [(_decoded(name), _decoded(value)) for name, _, value in pairs]


def _decoded(text: bytes) -> bytes:
    return unquote_to_bytes(text.replace(b"+", b" "))


def _encoded(text: bytes) -> bytes:
    return quote_from_bytes(text, "").encode()


def canonical_path(path: bytes, *, is_s3: bool) -> bytes:
    if is_s3:
        return b"/".join(_encoded(unquote_to_bytes(segment)) for segment in path.split(b"/"))
    kept: list[bytes] = []
    for segment in path.split(b"/"):
        if segment == b"..":
            del kept[-1:]
        elif segment not in (b"", b"."):
            kept.append(_encoded(segment))
    return b"/" + b"/".join(kept) + b"/" * bool(kept and path.endswith(b"/"))


def canonical_request(
    request: HttpRequest, signed: Sequence[bytes], payload_hash: bytes, *, is_s3: bool
) -> bytes:
    query = sorted((_encoded(name), _encoded(value)) for name, value in parameters(request.target))
    values: dict[bytes, list[bytes]] = {}
    for name, value, _ in request.fields:
        values.setdefault(name, []).append(b" ".join(value.split()))
    return b"\n".join(
        [
            request.method,
            canonical_path(request.target.partition(b"?")[0], is_s3=is_s3),
            b"&".join(b"%s=%s" % pair for pair in query),
            b"".join(b"%s:%s\n" % (name, b",".join(values[name])) for name in signed),
            b";".join(signed),
            payload_hash,
        ]
    )


class Signer:
    """Signs one request, and then each part of its body in a chain."""

    def __init__(self, key: AwsKey, claim: Claim, timestamp: bytes) -> None:
        """`timestamp` is the gateway's own, so that a guest can have nothing signed for later."""
        self.latest = b""
        self._key = key
        self._claim = claim
        self._timestamp = timestamp
        scope = [timestamp[:8], claim.region, claim.service, b"aws4_request"]
        self._scope = b"/".join(scope)
        self._derived = b"AWS4" + key.secret.encode()
        for part in scope:
            self._derived = hmac.digest(self._derived, part, "sha256")

    def request(self, request: HttpRequest, payload_hash: bytes) -> HttpRequest:
        """A signed copy. A presigned URL gets a header too, which no redirect can quote."""
        fields = [each for each in request.fields if each[0] not in _REPLACED]
        fields.append(field(b"X-Amz-Date", self._timestamp))
        if token := self._key.session_token:
            fields.append(field(b"X-Amz-Security-Token", token.encode()))
        if self._claim.is_s3 and b"x-amz-content-sha256" not in request.values:
            fields.append(field(b"X-Amz-Content-Sha256", payload_hash))
        signed = request.with_fields(fields)
        signed.target = _without_presigning(request.target)
        if not signed.target.startswith(b"/"):
            raise malformed("A signed request needs a path.")
        # The Host always, or the signature would be good at the service's other hosts.
        wanted = (self._claim.signed_headers - _NEVER_SIGNED) | {b"host"}
        names = sorted(n for n in signed.values if n in wanted or n.startswith(b"x-amz-"))
        canonical = canonical_request(signed, names, payload_hash, is_s3=self._claim.is_s3)
        signature = self._sign(ALGORITHM, _hash(canonical))
        parts = ALGORITHM, self._key.id.encode(), self._scope, b";".join(names), signature
        signed.put(b"Authorization", b"%s Credential=%s/%s, SignedHeaders=%s, Signature=%s" % parts)
        return signed

    def chunk(self, digest: bytes) -> bytes:
        return self._sign(ALGORITHM + b"-PAYLOAD", self.latest, EMPTY_HASH, digest)

    def trailers(self, canonical: bytes) -> bytes:
        return self._sign(ALGORITHM + b"-TRAILER", self.latest, _hash(canonical))

    def _sign(self, algorithm: bytes, *parts: bytes) -> bytes:
        text = b"\n".join([algorithm, self._timestamp, self._scope, *parts])
        self.latest = hmac.digest(self._derived, text, "sha256").hex().encode()
        return self.latest


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _without_presigning(target: bytes) -> bytes:
    path, _, query = target.partition(b"?")
    pairs = query.split(b"&")
    kept = [each for each in pairs if _decoded(each.partition(b"=")[0]).lower() not in _PRESIGNING]
    return target if kept == pairs else b"?".join(filter(None, [path, b"&".join(kept)]))
