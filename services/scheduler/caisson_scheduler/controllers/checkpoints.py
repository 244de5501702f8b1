"""Takes rolling checkpoints.

A checkpoint is no operation, so nothing in the scheduler waits for one. It yields instead: it is
thrown away if the sandbox's VM is replaced, or saved for another reason, before it is recorded.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import tenant_of
from caisson_lib.observability.instrument import Step, expect_steps
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.vmm.v1.machine_pb2 import SnapshotMachineResponse
from caisson_scheduler.clients.retry import Backoff, is_outage
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers.work_queue import WorkQueue
from caisson_scheduler.db import RacedError, checkpoints, events, objects, sandboxes
from caisson_scheduler.db.checkpoints import Attempt
from caisson_scheduler.model.checkpoints import retry_seconds
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.placement.worker_cache import WorkerCache, own_shard

log = logging.getLogger(__name__)

_STORE_BACKOFF_SECONDS = 15
# The VM has ended or moved, which has an event of its own.
_VM_GONE = (Reason.NOT_RESIDENT, Reason.WRONG_STATE, Reason.SANDBOX_LOST, Reason.SANDBOX_NOT_FOUND)
_UNANSWERED = "The guest did not answer, so any earlier checkpoint is kept until it does."


@dataclass
class CheckpointController:
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    tasks: Tasks
    replica_id: int

    def __post_init__(self) -> None:
        self._jobs = WorkQueue(self.tasks, self.settings.parallel_checkpoints)
        # Workers that could not reach the store. Their other sandboxes need not find that out.
        self._cut_off = Backoff[str](_STORE_BACKOFF_SECONDS)
        expect_steps("checkpoint")

    async def start_due(self) -> None:
        async with self.database.connection() as connection:
            known = await self.worker_cache.recent(connection)
            able = [
                worker.id
                for worker in await own_shard(connection, known, self.replica_id)
                if worker.takes_checkpoints and worker.id not in self._cut_off
            ]
            due = await checkpoints.due(connection, able)
        for sandbox_id, worker_id, scope in due:
            work = partial(self._take, sandbox_id, worker_id)
            # A guest can make its checkpoint take minutes, so tenants share a worker's slots.
            self._jobs.start(sandbox_id, work, worker_id, tenant_of(scope))

    async def _take(self, sandbox_id: str, worker_id: str) -> None:
        if worker_id in self._cut_off or not (begun := await self._begin(sandbox_id, worker_id)):
            return
        sandbox, attempt = begun
        await failpoint("scheduler.checkpoint.named")
        try:
            with Step("checkpoint", sandbox.id):
                done = await self.vmm.checkpoint(
                    sandbox, attempt.object_id, attempt.only_if_changed
                )
                if done.unanswered:
                    raise CaissonError(Reason.GUEST_FAULT, _UNANSWERED)
        except CaissonError as error:
            if error.reason == Reason.STORE_UNAVAILABLE:
                self._cut_off.add(worker_id)
            await self._fail(sandbox, attempt, error)
        else:
            await failpoint("scheduler.checkpoint.stored")
            await self._commit(sandbox, attempt, done)

    async def _begin(self, sandbox_id: str, worker_id: str) -> tuple[Sandbox, Attempt] | None:
        """Looks again, since the job may have waited long for its turn."""
        with suppress(RacedError):
            async with self.database.transaction() as connection:
                sandbox = await sandboxes.get(connection, sandbox_id)
                if not sandbox or sandbox.operation or sandbox.worker_id != worker_id:
                    return None
                await sandboxes.lock_unchanged(connection, sandbox)
                if await checkpoints.is_due(connection, sandbox_id):
                    await objects.name(connection, sandbox_id, [object_id := new_id()])
                    return sandbox, await checkpoints.begin(connection, sandbox, object_id)
        return None

    async def _commit(
        self, sandbox: Sandbox, attempt: Attempt, done: SnapshotMachineResponse
    ) -> None:
        async with self.database.transaction() as connection:
            if await checkpoints.may_end(connection, sandbox, attempt):
                await objects.describe(
                    connection, attempt.object_id, done.stored_bytes, sandbox.mounts
                )
                await checkpoints.commit(connection, sandbox, attempt, not done.unchanged)
            else:
                await checkpoints.note_other_save(connection, sandbox.id)
            await checkpoints.release(connection, sandbox.id, attempt)

    async def _fail(self, sandbox: Sandbox, attempt: Attempt, error: CaissonError) -> None:
        counts = not is_outage(error) and error.reason not in _VM_GONE
        if counts:
            log.warning("checkpoint failed", extra={"id": sandbox.id, "error": error.message})
        async with self.database.transaction() as connection:
            current = await checkpoints.may_end(connection, sandbox, attempt)
            if not is_outage(error):
                await checkpoints.release(connection, sandbox.id, attempt)
            if current:
                wait = retry_seconds(attempt.failures)
                await checkpoints.postpone(connection, sandbox.id, wait, counts)
            if current and counts and not attempt.failures:
                await events.note(connection, sandbox.id, "checkpoint_failed", error.message)
