"""Which key a request asks to be signed with, and whether it may be."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from caisson_lib.policy import Host
from caisson_netgw.policy.refusal import blocked, denied
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HttpRequest
from caisson_netgw.secrets.aws import sigv4
from caisson_netgw.secrets.aws.sigv4 import Claim

RULE = "aws-signing"
SIGNED_CHUNKS = b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
SIGNED_TRAILERS = SIGNED_CHUNKS + b"-TRAILER"
# Their answers are real credentials, which no one could redact.
_ISSUERS = frozenset({"iam", "s3express", "sts"})
BLANK_SIGNATURE = b"0" * 64
_COPY_SOURCE = b"x-amz-copy-source"


class Signing(NamedTuple):
    secret: Secret
    claim: Claim


def signing_for(request: HttpRequest, covering: Sequence[Secret]) -> Signing | None:
    keys = [secret for secret in covering if secret.aws_key]
    if not keys:
        return None
    claim = sigv4.read_claim(request)
    for secret in keys:
        if claim and claim.key_id == secret.placeholder:
            return Signing(secret, claim)
    shown = request.values.get(b"authorization", b"") + request.target
    if any(secret.placeholder in shown for secret in keys):
        raise blocked(
            RULE,
            "The gateway signs only with Signature Version 4, not 2 or 4a. For boto3's presigned "
            "URLs, set signature_version to s3v4.",
            400,
        )
    return None


def check_signing(request: HttpRequest, signing: Signing, host: Host, port: int) -> None:
    secret, claim = signing
    service = claim.service.decode().lower()
    listed = secret.binding.options.get("services", "").lower().replace(",", " ").split()
    if service not in listed and (listed or service in _ISSUERS):
        raise denied(
            f"The secret {secret.name} does not sign for {service}. To let it, name that in its "
            "option services.",
            RULE,
        )
    if secret.binding.has_paths:
        sources = [value for name, value, _ in request.fields if name == _COPY_SOURCE]
        sources += [
            v for name, v in sigv4.parameters(request.target) if name.lower() == _COPY_SOURCE
        ]
        for source in sources:
            path = _source_path(source, host, request.target)
            if not secret.binding.covers(host, port, request.method.decode(), path):
                raise denied(f"The secret {secret.name} is not bound to the copy's source.", RULE)


def _source_path(source: bytes, host: Host, target: bytes) -> str:
    """Where this host serves a copy's source. Empty if that is in another bucket."""
    plain = source.partition(b"?")[0].replace(b"%2F", b"/").replace(b"%2f", b"/")
    bucket, _, key = plain.removeprefix(b"/").partition(b"/")
    if host.text.encode().startswith(unquote_to_bytes(bucket) + b"."):
        return "/" + key.decode("latin-1")
    path = b"/%s/%s" % (bucket, key)
    return path.decode("latin-1") if target.startswith(b"/%s/" % bucket) else ""


def declared_hash(request: HttpRequest, claim: Claim) -> bytes | None:
    """What stands for the body in the signature. None if the body itself has to be hashed."""
    declared = request.values.get(b"x-amz-content-sha256")
    if declared is None:
        if claim.presigned and claim.is_s3:
            return sigv4.UNSIGNED
        return None if request.has_body else sigv4.EMPTY_HASH
    if declared.startswith(b"STREAMING-AWS4") and declared not in (SIGNED_CHUNKS, SIGNED_TRAILERS):
        raise blocked(RULE, "The gateway does not sign streams of events to a host.", 400)
    return declared


def hidden_in_response(
    status: int, signature: bytes, carried: Sequence[Secret]
) -> dict[bytes, bytes]:
    """The signature would work outside the gateway for some minutes.

    An error about it quotes what was signed in hexadecimal too, session token and all.
    """
    hidden = {signature: BLANK_SIGNATURE}
    if status >= 400:
        for value in [signature, *(value for each in carried for value, _, _ in each.hidden)]:
            spaced = value.hex(" ").encode()
            hidden |= dict.fromkeys([spaced, spaced.upper()], b"")
    return hidden
