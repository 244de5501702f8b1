"""PortService: hands out tokens and links for ports, and lists and revokes the links.

The scheduler keeps the links' records.
"""

import secrets
import time
from urllib.parse import SplitResult

from caisson_api.auth.ingress_cache import FRESH_SECONDS, IngressCache
from caisson_api.auth.tokens import Tokens
from caisson_api.clients.cache import Cache, Caches
from caisson_api.clients.channels import FleetStub
from caisson_api.model import links
from caisson_api.model.links import LinkToken
from caisson_api.model.port_target import RESERVED_PORTS, PortTarget
from caisson_api.model.tokens import Purpose
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import port_pb2 as pb
from caisson_proto.scheduler.v1.fleet_pb2 import EndLinkRequest, FindLinksRequest, NoteLinkRequest

_SIZE = 16384
_DEFAULT_LINK_SECONDS = 3600


class PortService:
    def __init__(
        self,
        fleet: FleetStub,
        tokens: Tokens,
        ingress: IngressCache,
        caches: Caches,
        base: SplitResult,
    ) -> None:
        self._fleet = fleet
        self._tokens = tokens
        self._ingress = ingress
        self._base = base
        self._revoked: Cache[str, bool] = caches.new(caches.expiring(_SIZE, FRESH_SECONDS))

    async def get_access(self, request: pb.GetPortAccessRequest) -> pb.GetPortAccessResponse:
        if request.port in RESERVED_PORTS:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"Port {request.port} is kept for E2B's clients. Use another, or a tunnel.",
            )
        target = PortTarget((await self._ingress.live_sandbox(request.sandbox_id)).id, request.port)
        url = f"{self._base.scheme}://{target.label}.{self._base.netloc}"
        token = await self._tokens.mint(Purpose.TRAFFIC, target.sandbox_id)
        response = pb.GetPortAccessResponse(url=url, token=token)
        if request.no_link:
            return response
        expiry = int(time.time()) + (request.link_seconds or _DEFAULT_LINK_SECONDS)
        subject = links.subject(target, expiry, secrets.token_hex(6))
        link = await self._tokens.mint(Purpose.LINK, subject)
        response.link, response.link_id = f"{url}/?{links.PARAMETER}={link}", links.id_of(link)
        response.link_expire_time.seconds = expiry
        await self._record(LinkToken(response.link_id, current_caller().key_id, target, expiry))
        return response

    async def list_links(self, request: pb.ListLinksRequest) -> pb.ListLinksResponse:
        find = FindLinksRequest(
            sandbox_id=request.sandbox_id,
            page_size=request.page_size,
            page_token=request.page_token,
        )
        found = await self._fleet.FindLinks(find)
        return pb.ListLinksResponse(links=found.links, next_page_token=found.next_page_token)

    async def revoke_link(self, request: pb.RevokeLinkRequest) -> pb.RevokeLinkResponse:
        found = links.genuine_token(await self._tokens.key(), links.token_in(request.link))
        if found and found.target.sandbox_id == request.sandbox_id:
            # An upsert, since a link of an earlier release has no record yet.
            return pb.RevokeLinkResponse(link=await self._record(found, revoked=True))
        by_id = EndLinkRequest(sandbox_id=request.sandbox_id, link_id=request.link.strip().lower())
        link = (await self._fleet.EndLink(by_id)).link
        self._revoked.put(link.id, True)
        return pb.RevokeLinkResponse(link=link)

    async def is_revoked(self, found: LinkToken) -> bool:
        async def read() -> bool:
            request = FindLinksRequest(sandbox_id=found.target.sandbox_id, link_id=found.id)
            return any(link.revoked for link in (await self._fleet.FindLinks(request)).links)

        return await self._revoked.get(found.id, read)

    async def _record(self, found: LinkToken, revoked: bool = False) -> pb.Link:
        link = pb.Link(id=found.id, port=found.target.port, key_id=found.key_id, revoked=revoked)
        link.expire_time.seconds = found.expiry
        await self._fleet.NoteLink(NoteLinkRequest(sandbox_id=found.target.sandbox_id, link=link))
        self._revoked.put(found.id, revoked)
        return link
