"""Finds the sandbox whose access token signed a request that names no sandbox.

Every token has to be tried, for a caller who has proved nothing yet. So searches run one at a
time, over a bounded list, rest for as long as they worked, and are refused when many are waiting.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from caisson_api.core.tokens import Claim, Purpose, Tokens, derive
from caisson_lib.errors import CaissonError, Reason
from caisson_proto.scheduler.v1.fleet_pb2 import ListSandboxIdsRequest, NoteTokenHolderRequest

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

MAX_SEARCHED = 50_000
MAX_WAITING = 256
_RECENT = 64
_BATCH = 500
_LIST_PAUSE_SECONDS = 0.1


class Signers:
    def __init__(self, fleet: "FleetServiceAsyncStub", tokens: Tokens) -> None:
        self._fleet = fleet
        self._tokens = tokens
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._listed: list[Claim] = []
        self._list_time = float("-inf")
        self._recent: OrderedDict[Claim, str] = OrderedDict()

    async def mint(self, sandbox_id: str) -> str:
        """An access token for the current caller, whose signatures can then be found."""
        token = await self._tokens.mint(Purpose.ACCESS, sandbox_id)
        await self._fleet.NoteTokenHolder(NoteTokenHolderRequest(sandbox_id=sandbox_id))
        return token

    async def find(self, signed_with: Callable[[str], bool]) -> Claim | None:
        """What the access token names that passes the test, which must be quick."""
        for claim, token in self._recent.items():
            if signed_with(token):
                self._recent.move_to_end(claim)
                return claim
        if self._waiting >= MAX_WAITING:
            raise CaissonError(
                Reason.LIMIT_EXCEEDED, "Too many signed URLs are being checked. Try again."
            )
        arrival = time.monotonic()
        self._waiting += 1
        try:
            async with self._turn:
                if self._list_time <= arrival:
                    await self._list()
                return await self._search(signed_with)
        finally:
            self._waiting -= 1

    async def _list(self) -> None:
        await asyncio.sleep(max(0, self._list_time + _LIST_PAUSE_SECONDS - time.monotonic()))
        asked = time.monotonic()
        listed = await self._fleet.ListSandboxIds(ListSandboxIdsRequest(limit=MAX_SEARCHED))
        self._listed, self._list_time = list(map(Claim, listed.sandbox_ids, listed.key_ids)), asked

    async def _search(self, signed_with: Callable[[str], bool]) -> Claim | None:
        key = await self._tokens.key()
        for start in range(0, len(self._listed), _BATCH):
            began = time.monotonic()
            for claim in self._listed[start : start + _BATCH]:
                if signed_with(token := derive(key, Purpose.ACCESS, claim)):
                    self._recent[claim] = token
                    if len(self._recent) > _RECENT:
                        self._recent.popitem(last=False)
                    return claim
            await asyncio.sleep(time.monotonic() - began)
        return None
