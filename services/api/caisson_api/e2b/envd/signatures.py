"""Signed URLs, which let whoever has one read or write one path."""

import base64
import hashlib
import hmac
import time
from typing import Literal

from caisson_api.e2b.envd.session import Session, by_token
from caisson_api.e2b.errors import E2bError
from caisson_api.e2b.routing import Call, Fields

Operation = Literal["read", "write"]
_MAX_BYTES = 4096


class FileQuery(Fields):
    path: str = ""
    username: str = ""
    signature: str = ""
    signature_expiration: int | None = None


def sign(query: FileQuery, operation: Operation, token: str) -> bytes:
    parts = [query.path, operation, query.username, token]
    if query.signature_expiration is not None:
        parts.append(str(query.signature_expiration))
    digest = hashlib.sha256(":".join(parts).encode()).digest()
    return b"v1_" + base64.b64encode(digest).rstrip(b"=")


async def admit(call: Call, query: FileQuery, operation: Operation) -> Session:
    if not query.signature:
        return await by_token(call, query.username)
    if query.signature_expiration is not None and query.signature_expiration < time.time():
        raise E2bError(401, "signature is already expired")
    # A colon in the name would let the signed text be split anew, into another path and operation.
    if ":" in query.username or len((query.path + query.username).encode()) > _MAX_BYTES:
        raise E2bError(400, "The path is too long, or the user's name has a colon.")
    # A `+` that was not escaped arrives as a space.
    presented = query.signature.replace(" ", "+").encode()
    claim = await call.relay.signers.find(
        lambda token: hmac.compare_digest(sign(query, operation, token), presented)
    )
    if claim is None:
        raise E2bError(401, "The signature is not valid, or its sandbox is gone.")
    await call.relay.admit_holder(claim.key_id, claim.subject)
    return Session(call.relay, claim.subject, query.username)
