"""Tells gateways whose effective policy has changed, whichever replica changed it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_proto.vault.v1.gateway_pb2 import WatchRightsResponse
from caisson_vault.db import notifications

_HEARTBEAT_SECONDS = 1.0
_PING_TIMEOUT_SECONDS = 30.0
_MAX_PENDING = 1000


@dataclass(eq=False)
class _Watcher:
    worker_id: str
    scopes: set[str] = field(default_factory=lambda: {""})
    sandbox_ids: set[str] = field(default_factory=set)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    lost: bool = False


class ChangeFeed:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._watchers: set[_Watcher] = set()
        self._listening = False

    async def listen(self) -> None:
        """Runs until the connection fails. A heartbeat vouches that it has not."""
        try:
            async with (
                self._database.connection() as connection,
                notifications.listening(connection, self._broadcast),
            ):
                self._listening = True
                while True:
                    for watcher in self._watchers:
                        watcher.ready.set()
                    await asyncio.sleep(_HEARTBEAT_SECONDS)
                    await notifications.ping(connection, _PING_TIMEOUT_SECONDS)
        finally:
            self._listening = False
            for watcher in self._watchers:
                watcher.lost = True
                watcher.ready.set()

    def _broadcast(self, change: notifications.Notification) -> None:
        for watcher in self._watchers:
            if change.worker_id not in ("", watcher.worker_id):
                continue
            (watcher.scopes if change.is_scope else watcher.sandbox_ids).add(change.name)
            if len(watcher.scopes) + len(watcher.sandbox_ids) > _MAX_PENDING:
                watcher.scopes, watcher.sandbox_ids = {""}, set()
            watcher.ready.set()

    async def watch(self, worker_id: str) -> AsyncIterator[WatchRightsResponse]:
        watcher = _Watcher(worker_id)
        if self._listening:
            watcher.ready.set()
        self._watchers.add(watcher)
        try:
            while True:
                await watcher.ready.wait()
                watcher.ready.clear()
                if watcher.lost:
                    raise CaissonError(
                        Reason.UNAVAILABLE, "The vault lost its database. Watch again."
                    )
                message = WatchRightsResponse(
                    scopes=watcher.scopes, sandbox_ids=watcher.sandbox_ids
                )
                watcher.scopes, watcher.sandbox_ids = set(), set()
                yield message
        finally:
            self._watchers.discard(watcher)
