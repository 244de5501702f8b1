"""Turns an API key, or the id of a token's key, into a caller, and checks its role."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from caisson_api.clients.backends import Backends
from caisson_api.clients.cache import Cache, Policy
from caisson_api.model.contract import Rpc
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.key_pb2 import RevokeKeyRequest, RevokeKeyResponse
from caisson_proto.api.v1.route_pb2 import Role
from caisson_proto.vault.v1.authentication_pb2 import AuthenticateRequest, CheckKeyRequest

TRUST_SECONDS = 1.0
CONFIRM_SECONDS = 1.0
_SIZE = 32768
_MAX_KEY_LENGTH = 256
# All tenants share the workers, whose load and pools would tell one about the others.
_ROOT_SERVICES = ("WorkerService",)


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


def require_rights(caller: Caller, rpc: Rpc) -> None:
    if caller.scope and rpc.method.containing_service.name in _ROOT_SERVICES:
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"This call needs a key of the root scope, and this key belongs to {caller.scope!r}.",
        )
    if caller.role < (needed := rpc.route.role):
        has, needs = (Role.Name(r).removeprefix("ROLE_").lower() for r in (caller.role, needed))
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"This call needs a key with the role {needs}, and this key has the role {has}.",
        )


class Keys:
    """Caches callers by the key's digest and by its id, which is how a token names it."""

    def __init__(self, backends: Backends) -> None:
        self._vault = backends.authentication
        patience = partial(backends.patience, "vault")
        self._callers = Cache[bytes | str, Caller](
            Policy(_SIZE, TRUST_SECONDS, backends.stale_seconds, patience, Reason.UNAUTHENTICATED),
            lambda _, caller: [caller.key_id],
        )
        # Why each key that is known to have ended did so, by its id.
        self._ended = Cache[str, str](Policy(_SIZE))
        backends.exits.push_async_callback(self._callers.aclose)

    async def caller(self, key: str, allow_stale: bool = True) -> Caller:
        digest = hashlib.sha256(key.encode()).digest()

        async def authenticate() -> Caller:
            known = self._callers.peek(digest)
            with self._noting_the_end(known.key_id if known else ""):
                return (await self._vault.Authenticate(AuthenticateRequest(key=key))).caller

        return await self._callers.get(digest, authenticate, allow_stale=allow_stale)

    async def holder(self, key_id: str) -> Caller:
        """The key that a genuine token was given to, so that the token ends when the key does."""

        async def check() -> Caller:
            with self._noting_the_end(key_id):
                return (await self._vault.CheckKey(CheckKeyRequest(key_id=key_id))).caller

        return await self._callers.get(key_id, check)

    async def confirm(self, key_id: str, check: Callable[[], Awaitable[Caller]]) -> None:
        """Raises if a key that was accepted has ended since. An outage does not end it."""
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                await check()
        except (TimeoutError, CaissonError) as error:
            if isinstance(error, CaissonError) and error.reason == Reason.UNAUTHENTICATED:
                raise
            if why := self._ended.peek(key_id):
                raise CaissonError(Reason.UNAUTHENTICATED, why) from None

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
        """A caller says whether an API rate applies to it."""
        scope = current_caller().scope
        self._callers.expire(lambda caller: within(caller.scope, scope))

    @contextmanager
    def _noting_the_end(self, key_id: str) -> Iterator[None]:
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
