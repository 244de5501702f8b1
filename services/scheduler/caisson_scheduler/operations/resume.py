"""Resume: unpauses or restores a sandbox. A cold resume boots its disks, even a lost one's."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import workers
from caisson_scheduler.engine.operation import OperationContext
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.placement import NoWorkerError
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Verb, disks_gone
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.operations.restore import Restore

# How long a worker is taken to have the files of a sandbox that it has suspended.
_FILES_KEPT = timedelta(minutes=10)


@dataclass(kw_only=True)
class Resume(Restore):
    verb = Verb.RESUME
    # Its timeout, if it has one, is at least this.
    least_timeout: int = 0

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        paused = context.sandbox.state is State.PAUSED
        return [] if paused else await super().prepare(context, connection)

    async def _request(self, connection: Connection, sandbox: Sandbox) -> PlacementRequest:
        lately = datetime.now(UTC) - sandbox.update_time < _FILES_KEPT
        return replace(await super()._request(connection, sandbox), has_files=lately)

    async def run(self, context: OperationContext) -> Sandbox:
        if context.sandbox.state is State.PAUSED:
            await failpoint("scheduler.unpause.begun")
            await context.vmm.unpause(context.sandbox)
            await failpoint("scheduler.unpause.unpaused")
            return await context.succeed(context.sandbox)
        await failpoint("scheduler.restore.begun")
        async with self._starting(context) as sandbox:
            await context.vmm.start(sandbox, self.object_id)
        return await self._succeed(context, sandbox, least_timeout=self.least_timeout)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        paused = context.sandbox.state is State.PAUSED
        return await (context.fail(error) if paused else super().undo(context, error))


@dataclass(kw_only=True)
class ColdResume(Restore):
    verb = Verb.COLD_RESUME
    cold: bool = True

    async def _request(self, connection: Connection, sandbox: Sandbox) -> PlacementRequest:
        if sandbox.state is not State.LOST:
            return await super()._request(connection, sandbox)
        # Whether they are booted there or copied, its disks can only come from its own worker.
        found = await workers.load(connection, [sandbox.worker_id or ""])
        if not found or found[0].lost:
            raise disks_gone(sandbox.id, worker_lost=True)
        if not found[0].online:
            raise NoWorkerError
        return PlacementRequest(
            sandbox.shape, prefer=found[0].id, holds_disks=True, recordings=sandbox.uses_recordings
        ).of(sandbox)

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.restore.begun")
        lost = context.sandbox.state is State.LOST
        in_place = lost and context.sandbox.worker_id == self.previous_worker_id
        if lost and not in_place and not self.stored:
            await self._copy_disks(context)
        async with self._starting(context) as sandbox:
            if in_place:
                await context.vmm.boot_own_disks(sandbox)
            else:
                await context.vmm.start(sandbox, self.object_id, cold=True)
        # Its own `object_id` stays, so that it can still go back to its last suspension.
        return await (context.succeed(sandbox) if in_place else self._succeed(context, sandbox))

    async def _copy_disks(self, context: OperationContext) -> None:
        """Takes a lost sandbox's disks through the store, to a worker that can boot them."""
        self.object_id = new_id()
        await context.name_objects([self.object_id])
        before = await self._on_previous_worker(context)
        try:
            await context.vmm.snapshot(before, self.object_id, leave_paused=True)
        except CaissonError as error:
            if error.reason == Reason.NOT_RESIDENT:
                raise disks_gone(before.id, worker_lost=not before.address) from None
            raise
        self.stored = True
        async with context.advance():
            pass
