"""Keeps warm VMs ready, in the background and out of the way of creates."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Connection, Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.retry import Backoff, is_outage
from caisson_scheduler.clients.vmm import VmmClient, warm_ref
from caisson_scheduler.controllers.work_queue import WorkQueue
from caisson_scheduler.db import pools, workers
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.keys.loans import lending_for_template
from caisson_scheduler.model import pool_sizing
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.pool_sizing import Pool, PoolKey
from caisson_scheduler.model.worker import WarmVm, Worker
from caisson_scheduler.placement.pool_demand import PoolDemand
from caisson_scheduler.placement.worker_cache import WorkerCache, own_shard

log = logging.getLogger(__name__)

# A refill competes for CPU with creates, and with the first command that follows one. So it waits
# until no operation runs, though not for ever.
_QUIET_SECONDS = 0.3
_LONGEST_WAIT_SECONDS = 3
_BACKOFF_SECONDS = 10
_WORKERS_AT_ONCE = 256
_CHOICE_SECONDS = 60
_FAILED_BASE_SECONDS = 60
# A worker whose bases are full gives up one for a pool this often at most.
_EVICTION_SECONDS = 300


@dataclass
class WarmPools:
    runner: OperationRunner
    demand: PoolDemand
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    replica_id: int
    clustered: bool

    def __post_init__(self) -> None:
        self._jobs = WorkQueue(self.tasks, _WORKERS_AT_ONCE, _BACKOFF_SECONDS)
        self._next_choice = 0.0
        self._preparing = WorkQueue(self.tasks, self.settings.parallel_machines, 0)
        self._evicting = Backoff[str](_EVICTION_SECONDS)
        # By worker and pool, so that a template which fails holds up no other.
        self._failed_starts = Backoff[tuple[str, PoolKey]](_BACKOFF_SECONDS)
        self._failed_bases = Backoff[tuple[str, PoolKey]](_FAILED_BASE_SECONDS)

    async def wanted(self, connection: Connection, known: list[Worker]) -> dict[PoolKey, Pool]:
        """How many warm VMs each worker should have, of each kind."""
        settings = self.settings
        if not (settings.pool_size or self.clustered):
            return {}
        kept = await pools.kept(connection, settings.pool_idle_seconds)
        serving = sum(worker.serving for worker in known)
        least, most = settings.pool_size, settings.pool_size and settings.pool_max_size
        return {
            key: Pool(tenant, pool_sizing.target(demand, serving, least, most))
            for key, (tenant, demand) in kept.items()
        }

    async def reconcile(self) -> None:
        """Waits for a create or for the next round, and starts work on each pool that needs it."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.demand.changed.wait(), self.settings.reconcile_seconds)
            await asyncio.sleep(_QUIET_SECONDS)
        self.demand.changed.clear()
        async with self.database.connection() as connection:
            used = list(self.demand.creates)
            for key, tenant in used:
                creates = self.demand.creates.pop((key, tenant))
                await pools.note_use(connection, key, tenant, creates)
            known = await self.worker_cache.recent(connection)
            wanted = await self.wanted(connection, known)
            if time.monotonic() > self._next_choice or any(key not in wanted for key, _ in used):
                await self._choose(connection)
                wanted = await self.wanted(connection, known)
            own = await own_shard(connection, known, self.replica_id)
        proven = [key for key in wanted if any(worker.has_prepared(*key) for worker in known)]
        for worker in own:
            unfinished = not all(warm.ready for warm in worker.warm)
            if unfinished or any(self._plan(worker, wanted)):
                self._jobs.start(worker.id, partial(self._refill, worker.id))
            missing = pool_sizing.to_prepare(worker, proven)
            missing = [key for key in missing if (worker.id, key) not in self._failed_bases]
            if missing and (worker.can_add_base or worker.id not in self._evicting):
                work = partial(self._prepare, worker, missing[0], wanted[missing[0]].tenant)
                self._preparing.start(worker.id, work)

    async def _choose(self, connection: Connection) -> None:
        settings = self.settings
        async with connection.transaction():
            each = settings.max_pools + pool_sizing.RARE_COUNT
            uses = await pools.lock_uses(connection, settings.pool_idle_seconds, each)
            await pools.keep_only(connection, pool_sizing.choose(uses, settings.max_pools))
        self._next_choice = time.monotonic() + _CHOICE_SECONDS

    def _plan(
        self, worker: Worker, wanted: dict[PoolKey, Pool]
    ) -> tuple[list[WarmVm], PoolKey | None]:
        """The warm VMs to drop, and the pool to add to."""
        targets = pool_sizing.allocate(worker, wanted)
        failed = [key for key in wanted if (worker.id, key) in self._failed_starts]
        return pool_sizing.surplus(worker, targets), pool_sizing.next_fill(worker, targets, failed)

    async def _prepare(self, worker: Worker, key: PoolKey, tenant: str) -> None:
        if not worker.can_add_base:
            self._evicting.add(worker.id)
        try:
            async with lending_for_template(self.database, worker.report.address, key.template):
                await self.vmm.prepare_quietly(worker.report.address, *key, tenant)
        except CaissonError as error:
            if not is_outage(error):
                self._failed_bases.add((worker.id, key))
            raise

    async def _refill(self, worker_id: str) -> None:
        # In a cluster, this scheduler's calls say nothing of how busy one worker is.
        wait = 0 if self.clustered else _LONGEST_WAIT_SECONDS
        deadline = time.monotonic() + wait
        while True:
            await self._wait_until_quiet(deadline)
            vm_id = new_id()
            reserved = await self._reserve(worker_id, vm_id)
            if reserved is None:
                return
            await self._start(vm_id, *reserved)

    async def _wait_until_quiet(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            left = _QUIET_SECONDS - self.runner.quiet_seconds
            if left <= 0:
                return
            await asyncio.sleep(left)

    async def _reserve(self, worker_id: str, vm_id: str) -> tuple[Worker, PoolKey, str] | None:
        """Drops the records of VMs that are not wanted, and adds one for the next that is."""
        async with self.database.transaction() as connection:
            known = await self.worker_cache.recent(connection)
            wanted = await self.wanted(connection, known)
            if not await workers.lock_placement(connection, [worker_id]):
                return None
            await pools.remove_unfinished(connection, worker_id, self.replica_id)
            if not (found := await workers.load(connection, [worker_id])):
                return None
            (worker,) = found
            unwanted, key = self._plan(worker, wanted)
            if unwanted:
                await pools.remove(connection, [warm.id for warm in unwanted])
            if key is None:
                return None
            await pools.add(connection, vm_id, worker_id, key, self.replica_id)
        return worker, key, wanted[key].tenant

    async def _start(self, vm_id: str, worker: Worker, key: PoolKey, tenant: str) -> None:
        vmm, query = self.vmm, self.database.query
        await failpoint("scheduler.refill.begun")
        try:
            await vmm.start_warm(worker.report.address, vm_id, *key, tenant)
        except CaissonError as error:
            await query(pools.remove, [vm_id])
            if is_outage(error):
                raise
            log.warning(
                "a warm VM did not start", extra={"worker": worker.id, "error": error.message}
            )
            self._failed_starts.add((worker.id, key))
            return
        await failpoint("scheduler.refill.started")
        if not await query(pools.mark_ready, vm_id):
            await vmm.destroy_unowned(worker.report.address, warm_ref(vm_id))
