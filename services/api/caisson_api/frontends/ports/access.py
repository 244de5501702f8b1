"""Who may reach a port: PortService, which hands out credentials, and the check of them."""

import secrets
import time
from collections.abc import Mapping

from starlette.requests import Request

from caisson_api.auth.tokens import Purpose, claim_of
from caisson_api.frontends.ports import links
from caisson_api.frontends.ports.link_records import LinkRecords
from caisson_api.frontends.ports.records import Records, live_sandbox
from caisson_api.frontends.ports.target import RESERVED_PORTS, Target
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import current_caller
from caisson_lib.settings.api import ApiSettings
from caisson_proto.api.v1 import port_pb2, sandbox_pb2

_TOKEN_HEADERS = ("caisson-port-token", "e2b-traffic-access-token")
_DEFAULT_LINK_SECONDS = 3600


class Access:
    def __init__(self, relay: Relay, settings: ApiSettings) -> None:
        self._relay = relay
        self._base = settings.ingress
        self._records = Records(relay)
        self._links = LinkRecords(relay)

    async def grant(self, request: port_pb2.GetPortAccessRequest) -> port_pb2.GetPortAccessResponse:
        if request.port in RESERVED_PORTS:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"Port {request.port} is kept for E2B's clients. Use another, or a tunnel.",
            )
        target = Target((await live_sandbox(self._relay, request.sandbox_id)).id, request.port)
        url = f"{self._base.scheme}://{target.label}.{self._base.netloc}"
        token = await self._relay.tokens.mint(Purpose.TRAFFIC, target.sandbox_id)
        response = port_pb2.GetPortAccessResponse(url=url, token=token)
        if request.no_link:
            return response
        expiry = int(time.time()) + (request.link_seconds or _DEFAULT_LINK_SECONDS)
        subject = links.subject(target, expiry, secrets.token_hex(6))
        link = await self._relay.tokens.mint(Purpose.LINK, subject)
        response.link, response.link_id = f"{url}/?{links.PARAMETER}={link}", links.id_of(link)
        response.link_expire_time.seconds = expiry
        await self._links.note(
            links.Pass(response.link_id, current_caller().key_id, target, expiry)
        )
        return response

    async def admit(self, request: Request, target: Target) -> sandbox_pb2.Ingress:
        """Decides without waking the sandbox, and makes its token's bearer the current caller."""
        self._relay.admit_visitor(target.sandbox_id)
        ingress = await self._records.ingress(target.sandbox_id)
        if ingress.public or await self._has_token(request.headers, target):
            return ingress
        presented = request.cookies.get(links.cookie_name(self._base.scheme), "")
        allowed = target.by_name and links.may_use_cookie(
            request.method, request.headers, self._base.scheme
        )
        if allowed and await self.seconds_left(target, presented):
            return ingress
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            "This port is private. Send the sandbox's token as Caisson-Port-Token or "
            "E2B-Traffic-Access-Token, or open a link from `caisson url`.",
        )

    async def seconds_left(self, target: Target, presented: str) -> int:
        """Zero unless a link's pass is valid, and neither it nor its key has been revoked."""
        now = int(time.time())
        found = links.valid_pass(await self._relay.tokens.key(), target, presented, now)
        if not found or not await self._holds(found.key_id, target):
            return 0
        return 0 if await self._links.is_revoked(found) else found.expiry - now

    async def _has_token(self, headers: Mapping[str, str], target: Target) -> bool:
        key = await self._relay.tokens.key()
        for name in _TOKEN_HEADERS:
            claim = claim_of(key, Purpose.TRAFFIC, headers.get(name, ""))
            if claim and claim.subject == target.sandbox_id:
                return await self._holds(claim.key_id, target)
        return False

    async def _holds(self, key_id: str, target: Target) -> bool:
        """Traffic to a port is no API call, so it counts against no rate."""
        try:
            await self._relay.admit_holder(key_id, target.sandbox_id, counted=False)
        except CaissonError as error:
            if error.reason != Reason.UNAUTHENTICATED:
                raise
            return False
        return True
