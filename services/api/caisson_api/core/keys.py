"""Turns the API key that a call presents into a caller, and checks its role."""

import asyncio
import hashlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from caisson_api.core.contract import Rpc
from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import Role
from caisson_proto.vault.v1.authentication_pb2 import AuthenticateRequest

if TYPE_CHECKING:
    from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceAsyncStub

TRUST_SECONDS = 1.0
_CONFIRM_SECONDS = 1.0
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
    """Remembers the vault's answers briefly. All go at once, so the cache cannot grow."""

    def __init__(self, vault: "AuthenticationServiceAsyncStub") -> None:
        self._vault = vault
        self.forget()

    def forget(self) -> None:
        self._callers: dict[bytes, Caller] = {}
        self._expiry = time.monotonic() + TRUST_SECONDS

    async def caller(self, key: str) -> Caller:
        if time.monotonic() >= self._expiry:
            self.forget()
        # An answer that `forget` overtakes lands in the dictionary that it threw away.
        callers = self._callers
        digest = hashlib.sha256(key.encode()).digest()
        if digest not in callers:
            callers[digest] = (await self._vault.Authenticate(AuthenticateRequest(key=key))).caller
        return callers[digest]

    async def confirm(self, key: str) -> None:
        """Raises if a key that was accepted has ended since. An outage does not end it."""
        try:
            async with asyncio.timeout(_CONFIRM_SECONDS):
                await self.caller(key)
        except TimeoutError:
            pass
        except CaissonError as error:
            if error.reason == Reason.UNAUTHENTICATED:
                raise
