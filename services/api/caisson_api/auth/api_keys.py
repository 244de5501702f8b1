"""Turns an API key, or the id of a token's key, into a caller."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from caisson_api.clients.cache import Cache, CachePolicy, Caches
from caisson_api.clients.channels import AuthenticationStub
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.key_pb2 import RevokeKeyRequest, RevokeKeyResponse
from caisson_proto.vault.v1.authentication_pb2 import AuthenticateRequest, CheckKeyRequest

FRESH_SECONDS = 1.0
_SIZE = 32768
_MAX_KEY_LENGTH = 256


def presented_key(headers: Mapping[str, str]) -> str:
    """The key in HTTP headers or gRPC metadata."""
    scheme, _, credentials = headers.get("authorization", "").strip().partition(" ")
    key = (credentials if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()
    if not key or len(key) > _MAX_KEY_LENGTH:
        raise CaissonError(
            Reason.UNAUTHENTICATED,
            "This call needs an API key. Send `Authorization: Bearer KEY`; "
            "`caisson env` on the server prints one.",
        )
    return key


class ApiKeys:
    """Caches callers by the key's digest and by its id, which is how a token names it."""

    def __init__(self, vault: AuthenticationStub, caches: Caches) -> None:
        self._vault = vault
        self._callers: Cache[bytes | str, Caller] = caches.new(
            caches.expiring(_SIZE, FRESH_SECONDS, Reason.UNAUTHENTICATED),
            lambda _, caller: [caller.key_id],
        )
        self._ended = Cache[str, str](CachePolicy(_SIZE))

    async def by_key(self, key: str, allow_stale: bool = True) -> Caller:
        digest = hashlib.sha256(key.encode()).digest()

        async def authenticate() -> Caller:
            known = self._callers.peek(digest)
            with self._recording_refusal(known.key_id if known else ""):
                return (await self._vault.Authenticate(AuthenticateRequest(key=key))).caller

        return await self._callers.get(digest, authenticate, allow_stale=allow_stale)

    async def by_id(self, key_id: str) -> Caller:
        """The key that a genuine token was given to, so that the token ends when the key does."""

        async def check() -> Caller:
            with self._recording_refusal(key_id):
                return (await self._vault.CheckKey(CheckKeyRequest(key_id=key_id))).caller

        return await self._callers.get(key_id, check)

    def why_ended(self, key_id: str) -> str | None:
        """None unless the key is known to be revoked or expired."""
        return self._ended.peek(key_id)

    def after_revoke(self, request: RevokeKeyRequest, response: RevokeKeyResponse | None) -> None:
        admin = current_caller()
        if response is None:
            # The vault may have done it all the same.
            self._callers.drop(
                lambda caller: caller.key_id == request.key_id and within(caller.scope, admin.scope)
            )
            self._callers.expire(lambda caller: within(caller.scope, admin.scope))
            return
        self._end(request.key_id, f"The API key {request.key_id} was revoked.")
        if response.issued_revoked:
            # The vault does not say which, but a key issues none outside its scope.
            scope = response.key.scope
            self._callers.drop(lambda c: within(c.scope, scope) and c.key_id != admin.key_id)

    def after_scope_change(self, *_: object) -> None:
        """A caller says whether an API rate applies to it, and an erasure revokes keys."""
        scope = current_caller().scope
        self._callers.expire(lambda caller: within(caller.scope, scope))

    @contextmanager
    def _recording_refusal(self, key_id: str) -> Iterator[None]:
        """The refusal of a key holds for its tokens and its other spelling, and the reverse."""
        try:
            yield
        except CaissonError as error:
            if key_id and error.reason == Reason.UNAUTHENTICATED:
                self._end(key_id, error.message)
            raise

    def _end(self, key_id: str, why: str) -> None:
        if not self._ended.peek(key_id):
            self._ended.put(key_id, why)
            self._callers.drop(lambda caller: caller.key_id == key_id)
