"""Acts on timers. Each kind of work on each worker has its own queue, so none waits for another."""

import asyncio
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.controllers.work_queue import WorkQueue
from caisson_scheduler.db import leases, replicas, timers
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.model.states import Verb
from caisson_scheduler.operations.delete import Delete
from caisson_scheduler.operations.suspend import Suspend

_PAGE = 1000

_LAPSE = Delete(reason="its client stopped renewing its lease", if_lease_lapsed=True)


@dataclass
class TimerController:
    lifecycle: Lifecycle
    settings: SchedulerSettings
    database: Database
    tasks: Tasks
    replica_id: int

    def __post_init__(self) -> None:
        self._jobs = WorkQueue(self.tasks, self.settings.parallel_machines)
        self._live_replicas: list[int] = []

    async def find_replicas(self) -> None:
        self._live_replicas = await self.database.query(replicas.live)

    async def expire(self) -> None:
        """Acts on the timers that have expired, and sleeps until the next one or the next round."""
        pause = self.settings.reconcile_seconds
        live = self._live_replicas if self.replica_id in self._live_replicas else [self.replica_id]
        shard = timers.Shard(live.index(self.replica_id), len(live))
        try:
            # Those that are queued, or backing off after a failure, would fill the page.
            taken = [str(name) for name in self._jobs]
            async with self.database.connection() as connection:
                coming = await timers.expiring(connection, pause, shard, taken, _PAGE)
                # One replica will do. If it dies, another is the first.
                lapsed = [] if shard.part else await leases.lapsed(connection, taken, _PAGE)
            for sandbox_id, version, worker_id, stores_volumes in lapsed:
                work = partial(self.lifecycle.perform_if_unchanged, sandbox_id, version, _LAPSE)
                self._jobs.start(sandbox_id, work, (worker_id, Verb.DELETE, stores_volumes))
            for each in coming:
                if each.seconds_left > 0:
                    pause = min(pause, each.seconds_left)
                    continue
                verb, reason, disks_only, _ = each.due
                suspend = Suspend(reason=reason, disks_only=disks_only)
                draft = suspend if verb is Verb.SUSPEND else Delete(reason=reason)
                work = partial(self.lifecycle.perform_if_unchanged, each.id, each.version, draft)
                self._jobs.start(each.name, work, (each.worker_id, verb, each.stores_volumes))
            if len(coming) == _PAGE and coming[-1].seconds_left <= 0:
                pause = 0
        finally:
            await asyncio.sleep(pause)
