"""Snapshot: stores a copy of a sandbox, and leaves it in the state that it was in."""

from dataclasses import dataclass
from datetime import UTC, datetime

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import (
    checkpoints,
    objects,
    quotas,
    sandboxes,
    snapshots,
    templates,
    workers,
)
from caisson_scheduler.engine.operation import ObjectOperation, OperationContext
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Verb


class CaptureOperation(ObjectOperation):
    """What a snapshot and a fork share."""

    async def _capture(self, context: OperationContext, disks_only: bool = False) -> None:
        if self.stored:
            return
        if not self.object_id:
            self.object_id = new_id()
            await context.name_objects([self.object_id])
        await failpoint("scheduler.capture.named")
        done = await context.vmm.snapshot(
            context.sandbox, self.object_id, leave_paused=False, disks_only=disks_only
        )
        await failpoint("scheduler.capture.stored")
        self.stored = True
        async with context.advance() as connection:
            await objects.describe(
                connection, self.object_id, done.stored_bytes, context.sandbox.mounts
            )
            resumable = not (disks_only or done.unanswered)
            if resumable and context.sandbox.is_checkpointed(datetime.now(UTC)):
                await checkpoints.adopt(connection, context.sandbox, self.object_id)

    def _reuse_suspension(self, sandbox: Sandbox) -> None:
        if sandbox.state is State.SUSPENDED:
            self.object_id, self.stored = sandbox.object_id or "", True


@dataclass(kw_only=True)
class TakeSnapshot(CaptureOperation):
    verb = Verb.SNAPSHOT
    snapshot_id: str = ""
    snapshot_name: str = ""
    moves_name: bool = False
    temporary: bool = False
    lifetime_seconds: int = 0
    disks_only: bool = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        scope = context.sandbox.scope
        if self.disks_only and context.sandbox.state is State.SUSPENDED:
            raise CaissonError(
                Reason.WRONG_STATE,
                "A suspended sandbox's snapshot holds all that was stored. Resume it first.",
            )
        if name := self.snapshot_name:
            if not self.moves_name:
                await snapshots.check_name_free(connection, scope, name)
            built = await templates.find(connection, name, scope, scope)
            if built or any(worker.offers(name) for worker in await workers.load(connection)):
                raise CaissonError(
                    Reason.ALREADY_EXISTS,
                    f"{name!r} is the name of a template. Choose another name.",
                )
        # Its size is known only once it is stored. If it does not fit then, it is thrown away.
        await quotas.check_storage(connection, scope, 1)
        self._reuse_suspension(context.sandbox)
        self.snapshot_id = new_id()
        return [self.snapshot_id]

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.snapshot.begun")
        await self._capture(context, self.disks_only)
        await failpoint("scheduler.snapshot.captured")
        sandbox, name = context.sandbox, self.snapshot_name
        async with context.database.transaction() as connection:
            await sandboxes.lock(connection, [sandbox])
            if self.moves_name:
                await snapshots.release_name(connection, sandbox.scope, name)
            await snapshots.insert(
                connection,
                sandbox,
                self.snapshot_id,
                name,
                self.object_id,
                self.temporary,
                self.lifetime_seconds,
            )
            return await context.succeed_in(connection, sandbox, self.snapshot_id)
