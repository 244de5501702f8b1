"""Finds the sandbox whose access token signed a request that names no sandbox.

Every token has to be tried, for a caller who has proved nothing yet. So searches run one at a
time, over a bounded list, rest for as long as they worked, and are refused when many are waiting.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from caisson_api.core.tokens import Purpose, Tokens, derive
from caisson_lib.errors import CaissonError, Reason
from caisson_proto.scheduler.v1.fleet_pb2 import ListSandboxIdsRequest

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
        self._listed: list[str] = []
        self._list_time = float("-inf")
        self._recent: OrderedDict[str, str] = OrderedDict()

    async def find(self, signed_with: Callable[[str], bool]) -> str | None:
        """The id of the sandbox whose access token passes the test, which must be quick."""
        for sandbox_id, token in self._recent.items():
            if signed_with(token):
                self._recent.move_to_end(sandbox_id)
                return sandbox_id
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
        self._listed, self._list_time = list(listed.sandbox_ids), asked

    async def _search(self, signed_with: Callable[[str], bool]) -> str | None:
        key = await self._tokens.key()
        for start in range(0, len(self._listed), _BATCH):
            began = time.monotonic()
            for sandbox_id in self._listed[start : start + _BATCH]:
                if signed_with(token := derive(key, Purpose.ACCESS, sandbox_id)):
                    self._recent[sandbox_id] = token
                    if len(self._recent) > _RECENT:
                        self._recent.popitem(last=False)
                    return sandbox_id
            await asyncio.sleep(time.monotonic() - began)
        return None
