"""Finds the sandbox whose access token signed a request.

Unless the request names its sandbox, every token has to be tried, for a caller who has proved
nothing yet. The likeliest are tried at once. The rest wait in a fair queue, which sleeps as long as
each batch took. So a flood of bad signatures holds up only its own client's long searches.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from caisson_api.auth.fair_queue import FairQueue
from caisson_api.auth.tokens import Tokens
from caisson_api.clients.cache import Cache, CachePolicy, Caches
from caisson_api.clients.channels import FleetStub
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_proto.scheduler.v1.fleet_pb2 import ListSandboxIdsRequest, NoteTokenHolderRequest

MAX_SEARCHED = 50_000
RECENT = 256
BATCH = 256
_LIST_PAUSE_SECONDS = 0.25
_LIST_DEADLINE = 10.0
_TOO_MANY = "Too many signed URLs from this address are being checked. Try again."


class _Listing(NamedTuple):
    claims: list[Claim]
    by_sandbox: dict[str, list[Claim]]


class SignedUrls:
    def __init__(self, fleet: FleetStub, tokens: Tokens, caches: Caches) -> None:
        self._fleet = fleet
        self._tokens = tokens
        self._queue = FairQueue(_TOO_MANY)
        # Only a key or a good signature adds to it.
        self._recent = Cache[Claim, str](CachePolicy(RECENT))
        # An old listing admits no one, since the key and the sandbox are checked afterwards.
        self._listing: Cache[str, _Listing] = caches.new(CachePolicy(1, timeout=caches.timeout))

    async def mint(self, sandbox_id: str) -> str:
        """An access token for the current caller, whose signatures can then be found."""
        token = await self._tokens.mint(Purpose.ACCESS, sandbox_id)
        await self._fleet.NoteTokenHolder(NoteTokenHolderRequest(sandbox_id=sandbox_id))
        self._recent.put(await self._tokens.claim(Purpose.ACCESS, token), token)
        return token

    async def find(
        self, signed_with: Callable[[str], bool], client: str, sandbox_id: str = ""
    ) -> Claim | None:
        """What the access token names that passes the test, which must be quick."""
        if claim := self._first(self._recent.items(), signed_with):
            return claim
        key = await self._tokens.key()
        await self._listing.get("", self._list, fresh_seconds=_LIST_PAUSE_SECONDS)

        def search(batch: list[Claim]) -> Claim | None:
            return self._first(((c, derive(key, Purpose.ACCESS, c)) for c in batch), signed_with)

        if sandbox_id:
            return search(self._latest.by_sandbox.get(sandbox_id, []))
        if (claim := search(self._latest.claims[:BATCH])) or len(self._latest.claims) <= BATCH:
            return claim
        async with self._queue.enter(client):
            # Taken only now, or each waiting request would keep a listing of its own in memory.
            claims = self._latest.claims
            for start in range(0, len(claims), BATCH):
                async with self._queue.resource:
                    began = time.monotonic()
                    if claim := search(claims[start : start + BATCH]):
                        return claim
                    await asyncio.sleep(time.monotonic() - began)
        return None

    @property
    def _latest(self) -> _Listing:
        return self._listing.peek("") or _Listing([], {})

    def _first(
        self, tokens: Iterable[tuple[Claim, str]], signed_with: Callable[[str], bool]
    ) -> Claim | None:
        for claim, token in tokens:
            if signed_with(token):
                self._recent.put(claim, token)
                return claim
        return None

    async def _list(self) -> _Listing:
        # Asked for only once no more requests can share it, so that it has the token of each.
        await asyncio.sleep(_LIST_PAUSE_SECONDS)
        request = ListSandboxIdsRequest(limit=MAX_SEARCHED)
        listed = await self._fleet.ListSandboxIds(request, timeout=_LIST_DEADLINE)
        listing = _Listing(list(map(Claim, listed.sandbox_ids, listed.key_ids)), {})
        for claim in listing.claims:
            listing.by_sandbox.setdefault(claim.subject, []).append(claim)
        return listing
