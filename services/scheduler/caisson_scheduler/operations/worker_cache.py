"""The workers as this scheduler last read them, for all that needs no exact answer."""

import math
import random
import time
import zlib
from collections.abc import Hashable, Sequence

from caisson_lib.database import Connection
from caisson_scheduler.db import schedulers, workers
from caisson_scheduler.model.placement import Need, NoWorkerError, Rank, Worker, ranks
from caisson_scheduler.operations.work_queue import Rests

# A fleet this small is as quick to read whole as in part.
FEW = 4
_FRESH_SECONDS = 1
_AVOID_SECONDS = 30


def share_of(known: Sequence[Worker], living: Sequence[int], number: int) -> list[Worker]:
    """The workers that one scheduler looks after. An overlap, as replicas change, does no harm."""
    if number not in living:
        return list(known)
    return [w for w in known if living[zlib.crc32(w.id.encode()) % len(living)] == number]


async def own_share(connection: Connection, known: list[Worker], number: int) -> list[Worker]:
    if len(known) < 2:
        return known
    return share_of(known, await schedulers.living(connection), number)


class FleetView:
    def __init__(self) -> None:
        self._known: list[Worker] = []
        self._ranked: dict[Need, dict[str, Rank]] = {}
        self._read_at = -math.inf
        self._failures = Rests[tuple[Hashable, str]](_AVOID_SECONDS)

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
        # Set first, so that other callers use the old view meanwhile.
        self._read_at = time.monotonic()
        self._known = await workers.load(connection)
        self._ranked.clear()
        return self._known

    async def recent(self, connection: Connection) -> list[Worker]:
        if self.is_small or time.monotonic() - self._read_at > _FRESH_SECONDS:
            return await self.exact(connection)
        return self._known

    async def ranked(self, connection: Connection, need: Need) -> dict[str, Rank]:
        """Worked out once for each reading, since most creates ask for the same."""
        known = await self.recent(connection)
        if need not in self._ranked:
            self._ranked[need] = ranks(known, need)
        return self._ranked[need]

    async def any_address(self, connection: Connection) -> str:
        """For work on the store, which all workers share."""
        online = [worker for worker in await self.recent(connection) if worker.online]
        if not online:
            raise NoWorkerError
        answering = [worker for worker in online if worker.responsive] or online
        healthy = [worker for worker in answering if not worker.problem]
        return random.choice(healthy or answering).report.address
