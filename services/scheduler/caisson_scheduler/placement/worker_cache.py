"""The workers as this scheduler last read them, for all that needs no exact answer."""

import math
import random
import time
from collections.abc import Hashable

from caisson_lib.database import Connection
from caisson_scheduler.clients.retry import Backoff
from caisson_scheduler.db import replicas, workers
from caisson_scheduler.model.placement import NoWorkerError, ranks, shard_of
from caisson_scheduler.model.worker import PlacementRequest, Rank, Worker

# A fleet this small is as quick to read whole as in part.
FEW = 4
_FRESH_SECONDS = 1
_AVOID_SECONDS = 30


async def own_shard(connection: Connection, known: list[Worker], replica_id: int) -> list[Worker]:
    if len(known) < 2:
        return known
    return shard_of(known, await replicas.live(connection), replica_id)


class WorkerCache:
    def __init__(self) -> None:
        self._known: list[Worker] = []
        self._ranked: dict[PlacementRequest, dict[str, Rank]] = {}
        self._read_at = -math.inf
        self._failures = Backoff[tuple[Hashable, str]](_AVOID_SECONDS)

    def note_failure(self, source: Hashable, worker_id: str) -> None:
        self._failures.add((source, worker_id))

    def failed_lately(self, source: Hashable) -> frozenset[str]:
        return frozenset(worker_id for each, worker_id in self._failures if each == source)

    def has_other_than(self, worker_id: str) -> bool:
        return any(worker.serving and worker.id != worker_id for worker in self._known)

    @property
    def is_small(self) -> bool:
        return len(self._known) <= FEW

    async def exact(self, connection: Connection) -> list[Worker]:
        # Set first, so that other callers use the old reading meanwhile.
        self._read_at = time.monotonic()
        self._known = await workers.load(connection)
        self._ranked.clear()
        return self._known

    async def recent(self, connection: Connection) -> list[Worker]:
        if self.is_small or time.monotonic() - self._read_at > _FRESH_SECONDS:
            return await self.exact(connection)
        return self._known

    async def ranked(self, connection: Connection, request: PlacementRequest) -> dict[str, Rank]:
        """Worked out once for each reading, since most creates ask for the same.

        Remove from it a worker that turns out to have no room.
        """
        known = await self.recent(connection)
        if request not in self._ranked:
            self._ranked[request] = ranks(known, request)
        return self._ranked[request]

    async def any_address(self, connection: Connection) -> str:
        """For work on the store, which all workers share."""
        return _any_address(await self.recent(connection))

    async def any_current_address(self, connection: Connection) -> str:
        """Likewise, but not of an earlier release, which cannot read what is encrypted."""
        return _any_address([w for w in await self.recent(connection) if w.report.encrypts])


def _any_address(known: list[Worker]) -> str:
    if not (online := [worker for worker in known if worker.online]):
        raise NoWorkerError
    answering = [worker for worker in online if worker.responsive] or online
    healthy = [worker for worker in answering if not worker.problem]
    return random.choice(healthy or answering).report.address
