"""Closes the difference between records and workers, recovers, and acts on idle timers."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.vmm.v1.machine_pb2 import ListMachinesResponse, MachineRef
from caisson_scheduler.clients.retry import is_outage
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers.preemption import Preemptor
from caisson_scheduler.controllers.work_queue import WorkQueue
from caisson_scheduler.db import RacedError, checkpoints, events, pools, sandboxes, wakes, workers
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.engine.operation import Operation
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.model import drift
from caisson_scheduler.model.placement import movable
from caisson_scheduler.model.states import Verb
from caisson_scheduler.model.worker import Worker
from caisson_scheduler.operations.pause import IdleOperation
from caisson_scheduler.operations.recover import Recover, note_failure
from caisson_scheduler.operations.repair import MarkLost
from caisson_scheduler.operations.resume import Resume
from caisson_scheduler.operations.suspend import Suspend
from caisson_scheduler.operations.verbs import VERBS
from caisson_scheduler.placement.worker_cache import WorkerCache, own_shard

log = logging.getLogger(__name__)

_MANY = 256
_SHORT_BACKOFF_SECONDS = 5
_SPREAD = 0.8


@dataclass
class Reconciler:
    runner: OperationRunner
    lifecycle: Lifecycle
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    replica_id: int
    clustered: bool

    def __post_init__(self) -> None:
        self._next_wake = 0.0
        # Repairs must not queue behind work that stores or starts whole VMs.
        self._repairs = WorkQueue(self.tasks, _MANY, _SHORT_BACKOFF_SECONDS)
        at_once = self.settings.parallel_machines
        self._heavy = WorkQueue(self.tasks, at_once)
        self._moving = WorkQueue(self.tasks, at_once, _SHORT_BACKOFF_SECONDS)
        # Those that found no room. Unless they are in the queue, its calls take all that comes.
        self._waiting = WorkQueue(self.tasks, _MANY, _SHORT_BACKOFF_SECONDS)
        self._preemptor = Preemptor(self.lifecycle, self.tasks, at_once)

    async def reconcile(self) -> None:
        async with self.database.connection() as connection:
            busy = await sandboxes.busy(connection, self.replica_id)
            await wakes.end_preemptions(connection)
            to_wake = await wakes.to_wake(connection)
            known = await self.worker_cache.recent(connection)
            own = await own_shard(connection, known, self.replica_id)
            on_lost_workers = await sandboxes.on_lost_workers(connection)
            to_recover = await checkpoints.to_recover(connection)
        for sandbox_id, operation_id in busy.items():
            if not self.runner.is_driving(operation_id):
                self._repairs.start(operation_id, partial(self._finish, sandbox_id), "taken over")
        online = [worker for worker in own if worker.online]
        for index, worker in enumerate(online):
            # Spread out, so that calls never queue behind a hundred workers' listings.
            delay = self.settings.reconcile_seconds * _SPREAD * index / len(online)
            self._repairs.start(worker.report.address, partial(self._reconcile_in, delay, worker))
            if worker.draining:
                self._repairs.start(("drain", worker.id), partial(self._drain, worker))
        for sandbox_id, version, worker_id in on_lost_workers:
            self._start(
                worker_id, sandbox_id, version, MarkLost(reason=f"worker {worker_id} is lost")
            )
        for sandbox_id, version, worker_id in to_recover if online else ():
            self._start_recovery(worker_id, sandbox_id, version)
        waiting = set(self._waiting)
        # Shuffled, so that those which fit nowhere hold up no others.
        for sandbox_id, version in random.sample(list(to_wake.items()), len(to_wake)):
            if online and sandbox_id not in waiting:
                self._heavy.start(sandbox_id, partial(self._wake, sandbox_id, version))

    def _start(self, worker_id: str, sandbox_id: str, version: int, draft: Operation) -> None:
        jobs = self._heavy if draft.verb is Verb.SUSPEND else self._repairs
        work = partial(self.lifecycle.perform_if_unchanged, sandbox_id, version, draft)
        if draft.verb is Verb.LOSE:
            work = partial(self._lose, worker_id, sandbox_id, version, draft)
        jobs.start((sandbox_id, draft.verb), work, worker_id)

    async def _lose(self, worker_id: str, sandbox_id: str, version: int, draft: Operation) -> None:
        await self.lifecycle.perform_if_unchanged(sandbox_id, version, draft)
        sandbox = await self.runner.read(sandbox_id)
        if sandbox and sandbox.recovering:
            self._start_recovery(worker_id, sandbox_id, sandbox.version)

    def _start_recovery(self, worker_id: str, sandbox_id: str, version: int) -> None:
        self._moving.start(sandbox_id, partial(self._recover, sandbox_id, version), worker_id)

    async def _recover(self, sandbox_id: str, version: int, waits: bool = False) -> None:
        try:
            await self._perform(waits)(sandbox_id, version, Recover())
        except CaissonError as error:
            if error.reason == Reason.NO_CAPACITY:
                self._waiting.start(sandbox_id, partial(self._recover, sandbox_id, version, True))
            with suppress(RacedError):
                async with self.database.transaction() as connection:
                    if sandbox := await sandboxes.get(connection, sandbox_id):
                        await note_failure(connection, sandbox, error)

    def _perform(self, waits: bool) -> Callable[[str, int, Operation], Awaitable[None]]:
        return self.lifecycle.perform_when_room if waits else self.lifecycle.perform_if_unchanged

    async def _finish(self, sandbox_id: str) -> None:
        if sandbox := await self.runner.read(sandbox_id):
            await self.runner.take_over(sandbox, retry_timeout=0)

    async def _wake(self, sandbox_id: str, version: int, waits: bool = False) -> None:
        if time.monotonic() < self._next_wake:
            return
        draft = Resume(healthy_only=self.clustered)
        try:
            await self._perform(waits)(sandbox_id, version, draft)
        except CaissonError as error:
            if error.reason in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED):
                raise
            if error.reason == Reason.NO_CAPACITY:
                self._waiting.start(sandbox_id, partial(self._wake, sandbox_id, version, True))
                return
            if error.reason == Reason.STORE_UNAVAILABLE:
                self._next_wake = time.monotonic() + _SHORT_BACKOFF_SECONDS
                return
            if (sandbox := await self.runner.read(sandbox_id)) and sandbox.preempted:
                raise  # To its owner it runs, so it is tried again, and no retention begins.
            reason = f"it could not be resumed: {error.message}"
            await self.database.query(wakes.give_up, sandbox_id, reason)

    async def _drain(self, worker: Worker) -> None:
        async with self.database.connection() as connection:
            its = await sandboxes.on_worker(connection, worker.id)
            known = await self.worker_cache.recent(connection)
        draft = Suspend(reason=f"its worker, {worker.id}, was drained", wake_after_start=True)
        # A few at a time, so that the next are chosen in the knowledge of where these went.
        few = self.settings.parallel_machines
        for sandbox in movable(worker, its, known)[:few]:
            work = partial(self.lifecycle.perform_if_unchanged, sandbox.id, sandbox.version, draft)
            self._moving.start(sandbox.id, work)

    async def _reconcile_in(self, seconds: float, worker: Worker) -> None:
        await asyncio.sleep(seconds)
        await self.reconcile_worker(worker)

    async def reconcile_worker(self, worker: Worker) -> None:
        """`worker` must have been read before this call, like the records. See `drift`."""
        records = await self.database.query(sandboxes.vm_records, worker.id)
        listed = await self._list_vms(worker)
        vms, relief = listed.machines, self._preemptor.relieve(worker, records, listed)
        for repair in drift.repairs(records, vms):
            draft = VERBS[repair.verb](reason=repair.reason)
            if isinstance(draft, IdleOperation):
                draft.min_idle_seconds = repair.min_idle_seconds
            self._start(worker.id, repair.record.id, repair.record.version, draft)
        leaving = {record.id for record, _ in relief.sandboxes}
        for record, reason in drift.waits(records, vms):
            if record.id not in leaving:
                await self._note_wait(record, reason)
        alive = {status.machine.sandbox_id for status in vms if not drift.has_ended(status)}
        dead = [warm.id for warm in worker.warm if warm.ready and warm.id not in alive]
        dead += relief.warm_ids
        if not dead and not drift.orphans(records, [warm.id for warm in worker.warm], vms):
            return
        async with self.database.connection() as connection:
            await pools.remove(connection, dead)
            # In this order, so that a VM which is claimed between the two reads is in one.
            warm_ids = await pools.ids_on(connection, worker.id)
            records = await sandboxes.vm_records(connection, worker.id)
        orphans = drift.orphans(records, warm_ids, vms)
        results = await asyncio.gather(
            *(self._destroy(worker, orphan) for orphan in orphans), return_exceptions=True
        )
        for result in results:
            if result is not None:
                raise result

    async def _note_wait(self, record: drift.VmRecord, reason: str) -> None:
        kind = drift.wait_of(reason or record.state_reason) + "_wait_"
        kind += "began" if reason else "ended"
        with suppress(RacedError):
            async with self.database.transaction() as connection:
                await sandboxes.explain(connection, record, reason)
                await sandboxes.restart_idle_time(connection, record.id)
                await events.note(connection, record.id, kind, reason)

    async def _list_vms(self, worker: Worker) -> ListMachinesResponse:
        """Also notes whether it can be reached. One failure will do: a call waits to connect."""
        try:
            vms = await self.vmm.list_vms(worker.report.address)
        except CaissonError as error:
            await self._note_unreachable(worker, is_outage(error))
            raise
        await self._note_unreachable(worker, False)
        return vms

    async def _note_unreachable(self, worker: Worker, unreachable: bool) -> None:
        if unreachable != worker.unreachable:
            await self.database.query(workers.set_unreachable, worker.id, unreachable)

    async def _destroy(self, worker: Worker, orphan: MachineRef) -> None:
        log.info("destroying an orphaned VM", extra={"id": orphan.sandbox_id})
        await self.vmm.destroy_unowned(worker.report.address, orphan)
