"""Signed URLs, which let whoever has one read or write one path."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import Field

from caisson_api.auth.fair_queue import client_of
from caisson_api.frontends.e2b.envd.sandbox import SandboxHandle, by_token
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Fields

FileOperation = Literal["read", "write"]
_MAX_BYTES = 4096
_SANDBOX_HOST = re.compile(r"49983-([a-z0-9]+)\.")


class FileQuery(Fields):
    path: str = ""
    username: str = ""
    signature: str = ""
    signature_expiration: int | None = Field(default=None, lt=10**20)


def signer(query: FileQuery, operation: FileOperation) -> Callable[[str], bytes]:
    """Signs with any token. The path is hashed once, so a long one makes a search no longer."""
    start = hashlib.sha256(f"{query.path}:{operation}:{query.username}:".encode())
    end = "" if query.signature_expiration is None else f":{query.signature_expiration}"

    def with_token(token: str) -> bytes:
        digest = start.copy()
        digest.update((token + end).encode())
        return b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")

    return with_token


def named_sandbox(headers: Mapping[str, str]) -> str:
    """Empty for a URL under E2B_SANDBOX_URL, as the SDKs make them."""
    named = _SANDBOX_HOST.match(headers.get("host", "").lower())
    return named[1] if named else headers.get("e2b-sandbox-id", "").strip()


async def admit(ctx: E2bContext, query: FileQuery, operation: FileOperation) -> SandboxHandle:
    if not query.signature:
        return await by_token(ctx, query.username)
    if query.signature_expiration is not None and query.signature_expiration < time.time():
        raise E2bError(401, "signature is already expired")
    # A colon in the name would let the signed text be split anew, into another path and operation.
    if ":" in query.username or len((query.path + query.username).encode()) > _MAX_BYTES:
        raise E2bError(400, "The path is too long, or the user's name has a colon.")
    # A `+` that was not escaped arrives as a space.
    presented = query.signature.replace(" ", "+").encode()
    signature_of, peer = signer(query, operation), ctx.request.client
    claim = await ctx.signed_urls.find(
        lambda token: hmac.compare_digest(signature_of(token), presented),
        client_of(peer.host if peer else ""),
        named_sandbox(ctx.request.headers),
    )
    if claim is None:
        raise E2bError(401, "The signature is not valid, or its sandbox is gone.")
    await ctx.authenticator.admit_token(claim.key_id, claim.subject)
    return SandboxHandle(ctx.router, claim.subject, query.username)
