"""Keeps warm VMs ready, in the background and out of the way of creates."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from caisson_lib.database import Connection
from caisson_lib.errors import CaissonError
from caisson_lib.faults import fault_point
from caisson_scheduler.backends import Backends
from caisson_scheduler.fleet_view import own_share
from caisson_scheduler.jobs import Jobs
from caisson_scheduler.machines import warm_ref
from caisson_scheduler.names import new_id
from caisson_scheduler.operations import Operations
from caisson_scheduler.placement import Worker
from caisson_scheduler.pool_plan import PoolKey, next_fill, next_to_prepare, surplus, target
from caisson_scheduler.store import pools, workers

# A refill competes for CPU with creates, and with the first command that follows one. So it waits
# for a lull, though not for ever.
_LULL_SECONDS = 0.3
_LONGEST_WAIT_SECONDS = 3
_REST_SECONDS = 10
_WORKERS_AT_ONCE = 256


class Pools:
    def __init__(self, backends: Backends, operations: Operations) -> None:
        self._backends = backends
        self._operations = operations
        self._jobs = Jobs(backends.tasks, _WORKERS_AT_ONCE, _REST_SECONDS)
        self._used: Counter[PoolKey] = Counter()
        self._preparing = Jobs(backends.tasks, backends.settings.parallel_machines)
        self._nudged = asyncio.Event()

    def note_use(self, key: PoolKey, creates: int = 1) -> None:
        self._used[key] += creates
        self._nudged.set()

    async def wanted(self, connection: Connection, known: list[Worker]) -> dict[PoolKey, int]:
        """How many warm VMs each worker should have, of each kind."""
        settings = self._backends.settings
        if not (settings.pool_size or self._backends.cluster.enabled):
            return {}
        demand = await pools.demand(connection, settings.pool_idle_seconds, settings.max_pools)
        if not settings.pool_size:
            return dict.fromkeys(demand, 0)
        serving = sum(worker.online and not worker.draining for worker in known)
        return {
            key: target(creates, serving, settings.pool_size, settings.pool_max_size)
            for key, creates in demand.items()
        }

    async def tend(self) -> None:
        """Waits for a create or for the next round, and sets about each pool that needs it."""
        settings = self._backends.settings
        with suppress(TimeoutError):
            await asyncio.wait_for(self._nudged.wait(), settings.reconcile_seconds)
            await asyncio.sleep(_LULL_SECONDS)
        self._nudged.clear()
        async with self._backends.database.connection() as connection:
            for key in list(self._used):
                await pools.note_use(connection, key, self._used.pop(key))
            known = await self._backends.fleet.recent(connection)
            wanted = await self.wanted(connection, known)
            own = await own_share(connection, known, self._backends.presence.number)
        proven = [key for key in wanted if any(worker.has_prepared(*key) for worker in known)]
        for worker in own:
            unfinished = not all(warm.ready for warm in worker.warm)
            if unfinished or surplus(worker, wanted) or next_fill(worker, wanted):
                self._jobs.start(worker.id, partial(self._refill, worker.id))
            if lacking := next_to_prepare(worker, proven):
                prepare = self._backends.machines.prepare_quietly
                self._preparing.start(worker.id, partial(prepare, worker.report.address, *lacking))

    async def _refill(self, worker_id: str) -> None:
        # In a cluster, this scheduler's calls say nothing of how busy one worker is.
        wait = 0 if self._backends.cluster.enabled else _LONGEST_WAIT_SECONDS
        deadline = time.monotonic() + wait
        while True:
            await self._lull(deadline)
            machine_id = new_id()
            reserved = await self._reserve(worker_id, machine_id)
            if reserved is None:
                return
            await self._start(machine_id, *reserved)

    async def _lull(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            left = _LULL_SECONDS - self._operations.quiet_seconds
            if left <= 0:
                return
            await asyncio.sleep(left)

    async def _reserve(self, worker_id: str, machine_id: str) -> tuple[Worker, PoolKey] | None:
        """Drops the records of VMs that are not wanted, and adds one for the next that is."""
        filler = self._backends.presence.number
        async with self._backends.database.transaction() as connection:
            known = await self._backends.fleet.recent(connection)
            wanted = await self.wanted(connection, known)
            if not await workers.lock_placement(connection):
                return None
            await pools.remove_unfinished(connection, worker_id, filler)
            if not (found := await workers.load(connection, [worker_id])):
                return None
            (worker,) = found
            if unwanted := surplus(worker, wanted):
                await pools.remove(connection, [warm.id for warm in unwanted])
            key = next_fill(worker, wanted)
            if key is None:
                return None
            await pools.add(connection, machine_id, worker_id, key, filler)
        return worker, key

    async def _start(self, machine_id: str, worker: Worker, key: PoolKey) -> None:
        machines, database = self._backends.machines, self._backends.database
        await fault_point("scheduler.refill.begun")
        try:
            await machines.start_warm(worker.report.address, machine_id, *key)
        except CaissonError:
            async with database.connection() as connection:
                await pools.remove(connection, [machine_id])
            raise
        await fault_point("scheduler.refill.started")
        async with database.connection() as connection:
            kept = await pools.mark_ready(connection, machine_id)
        if not kept:
            await machines.destroy_unclaimed(worker.report.address, warm_ref(machine_id))
