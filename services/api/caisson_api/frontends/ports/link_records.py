"""Lists and revokes links, whose records the scheduler keeps, and caches which are revoked."""

from functools import partial

from caisson_api.clients.cache import Cache, Policy
from caisson_api.frontends.ports import links, records
from caisson_api.routing.router import Relay
from caisson_proto.api.v1 import port_pb2 as pb
from caisson_proto.scheduler.v1.fleet_pb2 import EndLinkRequest, FindLinksRequest, NoteLinkRequest

_SIZE = 16384


class LinkRecords:
    def __init__(self, relay: Relay) -> None:
        backends = relay.backends
        self._tokens, self._fleet = relay.tokens, backends.fleet
        patience = partial(backends.patience, "scheduler")
        self._revoked = Cache[str, bool](
            Policy(_SIZE, records.TRUST_SECONDS, backends.stale_seconds, patience)
        )
        backends.exits.push_async_callback(self._revoked.aclose)
        relay.answer_here(pb.ListLinksRequest, self._list)
        relay.answer_here(pb.RevokeLinkRequest, self._revoke)

    async def note(self, found: links.Pass, revoked: bool = False) -> None:
        link = pb.Link(id=found.id, port=found.target.port, key_id=found.key_id, revoked=revoked)
        link.expire_time.seconds = found.expiry
        await self._fleet.NoteLink(NoteLinkRequest(sandbox_id=found.target.sandbox_id, link=link))
        self._revoked.put(found.id, revoked)

    async def is_revoked(self, found: links.Pass) -> bool:
        async def read() -> bool:
            request = FindLinksRequest(sandbox_id=found.target.sandbox_id, link_id=found.id)
            return any(link.revoked for link in (await self._fleet.FindLinks(request)).links)

        return await self._revoked.get(found.id, read)

    async def _list(self, request: pb.ListLinksRequest) -> pb.ListLinksResponse:
        found = await self._fleet.FindLinks(
            FindLinksRequest(
                sandbox_id=request.sandbox_id,
                page_size=request.page_size,
                page_token=request.page_token,
            )
        )
        return pb.ListLinksResponse(links=found.links, next_page_token=found.next_page_token)

    async def _revoke(self, request: pb.RevokeLinkRequest) -> pb.RevokeLinkResponse:
        link_id = request.link.strip().lower()
        found = links.genuine_pass(await self._tokens.key(), links.pass_in(request.link))
        if found and found.target.sandbox_id == request.sandbox_id:
            # A link of an earlier release has no record yet.
            await self.note(found, revoked=True)
            link_id = found.id
        ending = EndLinkRequest(sandbox_id=request.sandbox_id, link_id=link_id)
        link = (await self._fleet.EndLink(ending)).link
        self._revoked.put(link.id, True)
        return pb.RevokeLinkResponse(link=link)
