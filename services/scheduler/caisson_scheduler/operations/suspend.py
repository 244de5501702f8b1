"""Suspend: writes a sandbox and its volumes to the store, and destroys its VM."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.db import objects, volumes
from caisson_scheduler.engine.operation import ObjectOperation, OperationContext
from caisson_scheduler.model import mounts
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.operations.pause import IdleOperation


@dataclass(kw_only=True)
class Suspend(IdleOperation, ObjectOperation):
    verb = Verb.SUSPEND
    disks_only: bool = False
    # For a shutdown or a drain: if it was meant to run, it is resumed when it can be.
    wake_after_start: bool = False
    preempted: Preempted | None = None
    # The volume revisions that it writes, by path.
    revisions: Mapping[str, str] = field(default_factory=dict)

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        running = context.sandbox.state is State.RUNNING
        self.wake_after_start &= running or context.sandbox.state_reason == WAITS_FOR_DISK
        return []

    async def run(self, context: OperationContext) -> Sandbox:
        if not self.stored:
            await self._store(context)
        # From here the stored object is the sandbox, and there is no way back.
        await failpoint("scheduler.suspend.recorded")
        with ignoring_refusal("destroy"):
            await context.vmm.destroy(context.sandbox, preempted=bool(self.preempted))
        await failpoint("scheduler.suspend.destroyed")
        wake = self.wake_after_start or bool(self.preempted)
        outcome = replace(
            context.sandbox, worker_id=None, wake_after_start=wake, preempted=self.preempted
        )
        with ignoring_refusal("grant"):
            await context.vault.issue_grant(outcome)
        return await context.succeed(outcome)

    async def _store(self, context: OperationContext) -> None:
        await failpoint("scheduler.suspend.begun")
        # New ids at each attempt: the VM may have run on since an earlier one stored something.
        self.object_id = new_id()
        self.revisions = mounts.new_revisions(mounts.written(context.sandbox.mounts))
        await context.name_objects([*self.revisions.values(), self.object_id])
        await failpoint("scheduler.suspend.named")
        done = await context.vmm.snapshot(
            context.sandbox,
            self.object_id,
            leave_paused=True,
            revisions=self.revisions,
            min_idle_seconds=self.min_idle_seconds,
            disks_only=self.disks_only,
            preempted=bool(self.preempted),
        )
        await failpoint("scheduler.suspend.stored")
        self.stored, revised = True, mounts.revised(context.sandbox.mounts, self.revisions)
        sandbox = replace(context.sandbox, object_id=self.object_id, mounts=revised)
        async with context.advance(sandbox) as connection:
            await objects.describe(connection, self.object_id, done.stored_bytes, revised)
            await volumes.set_revisions(connection, revised)
