"""Who may reach a port: anyone if it is public, or else the bearer of a token or a link."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.requests import Request

from caisson_api.auth.authenticator import Authenticator
from caisson_api.auth.ingress_cache import IngressCache
from caisson_api.auth.port_service import PortService
from caisson_api.auth.tokens import Tokens
from caisson_api.model import links
from caisson_api.model.port_target import PortTarget
from caisson_api.model.tokens import Purpose, claim_of
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2

_TOKEN_HEADERS = ("caisson-port-token", "e2b-traffic-access-token")


@dataclass(frozen=True)
class PortAccess:
    authenticator: Authenticator
    tokens: Tokens
    ingress_cache: IngressCache
    ports: PortService
    scheme: str

    async def admit(self, request: Request, target: PortTarget) -> sandbox_pb2.Ingress:
        """Decides without waking the sandbox, and makes its token's bearer the current caller."""
        self.authenticator.admit_anonymous(target.sandbox_id)
        ingress = await self.ingress_cache.ingress(target.sandbox_id)
        if ingress.public or await self._has_token(request.headers, target):
            return ingress
        presented = request.cookies.get(links.cookie_name(self.scheme), "")
        allowed = links.may_use_cookie(request.method, request.headers, self.scheme)
        if target.by_name and allowed and await self.seconds_left(target, presented):
            return ingress
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            "This port is private. Send the sandbox's token as Caisson-Port-Token or "
            "E2B-Traffic-Access-Token, or open a link from `caisson url`.",
        )

    async def seconds_left(self, target: PortTarget, presented: str) -> int:
        """Zero unless a link's token is valid, and neither it nor its key has been revoked."""
        now = int(time.time())
        found = links.valid_token(await self.tokens.key(), target, presented, now)
        if not found or not await self._admit_bearer(found.key_id, target):
            return 0
        return 0 if await self.ports.is_revoked(found) else found.expiry - now

    async def _has_token(self, headers: Mapping[str, str], target: PortTarget) -> bool:
        key = await self.tokens.key()
        for name in _TOKEN_HEADERS:
            claim = claim_of(key, Purpose.TRAFFIC, headers.get(name, ""))
            if claim and claim.subject == target.sandbox_id:
                return await self._admit_bearer(claim.key_id, target)
        return False

    async def _admit_bearer(self, key_id: str, target: PortTarget) -> bool:
        """Traffic to a port is no API call, so it counts against no rate."""
        try:
            await self.authenticator.admit_token(key_id, target.sandbox_id, counted=False)
        except CaissonError as error:
            if error.reason != Reason.UNAUTHENTICATED:
                raise
            return False
        return True
