"""Which sandbox a request is for, as which user, and what to say once that sandbox is gone."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext
from caisson_api.model.tokens import Purpose
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING, GetSandboxRequest

_HEADERS = {Purpose.ACCESS: "x-access-token", Purpose.TRAFFIC: "e2b-traffic-access-token"}
_GONE = (Reason.SANDBOX_NOT_FOUND, Reason.SANDBOX_LOST)
# A sandbox that sleeps gives one of these, but so can one that runs.
_PERHAPS_GONE = (Reason.WRONG_STATE, Reason.NOT_RESIDENT)


class SandboxGoneError(E2bError):
    """The SDKs, and their users' code, look for this status and these words."""

    def __init__(self) -> None:
        super().__init__(
            502,
            "The sandbox was not found: it is paused, or the sandbox was killed or reached its end "
            "of life",
        )


@dataclass(frozen=True)
class SandboxHandle:
    router: Router
    id: str
    # Empty for the template's default user.
    user: str

    def at(self, path: str) -> dict[str, Any]:
        """What every file request has. On E2B the user owns what is made, and root makes it."""
        return {
            "sandbox_id": self.id,
            "path": path or ".",
            "user": self.user,
            "access": {"privileged": True},
        }

    @asynccontextmanager
    async def translating(self) -> AsyncIterator[None]:
        """Turns the failures that every route reports alike into E2B's."""
        try:
            yield
        except CaissonError as error:
            if error.reason == Reason.UNKNOWN_USER:
                raise E2bError(401, error.message) from None
            if error.reason in _GONE or (error.reason in _PERHAPS_GONE and await self._sleeps()):
                raise SandboxGoneError from None
            raise

    async def _sleeps(self) -> bool:
        try:
            found = await self.router.unary(GetSandboxRequest(sandbox_id=self.id))
        except CaissonError as error:
            return error.reason in _GONE
        return not (found.sandbox.state == SANDBOX_STATE_RUNNING or found.sandbox.preempted)


async def by_token(ctx: E2bContext, user: str, purpose: Purpose = Purpose.ACCESS) -> SandboxHandle:
    headers = ctx.request.headers
    sandbox_id, key_id = await ctx.tokens.claim(purpose, headers.get(_HEADERS[purpose], ""))
    if headers.get("e2b-sandbox-id", sandbox_id) != sandbox_id:
        raise E2bError(401, f"The {purpose} token is another sandbox's.")
    await ctx.authenticator.admit_token(key_id, sandbox_id)
    return SandboxHandle(ctx.router, sandbox_id, user)


def basic_user(authorization: str) -> str:
    """The name in an `Authorization: Basic` header. Other schemes are a proxy's business."""
    scheme, _, encoded = authorization.strip().partition(" ")
    if scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(encoded.strip(), validate=True).decode().partition(":")[0]
    except ValueError:
        raise E2bError(401, "The Authorization header must be `name:` in base64.") from None
