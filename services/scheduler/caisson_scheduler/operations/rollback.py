"""Rollback: replaces a sandbox's VM with one from a snapshot, or from where it started."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import restore_points, snapshots
from caisson_scheduler.db.restore_points import RestorePoint
from caisson_scheduler.engine.operation import Argument, OperationContext
from caisson_scheduler.model import mounts
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.shape import require_boot
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.operations.restore import Restore
from caisson_scheduler.operations.save_volume import record_revisions


@dataclass(kw_only=True)
class Rollback(Restore):
    verb = Verb.ROLLBACK
    # A snapshot's name or id, and the caller's scope, in which that is looked up.
    snapshot: Argument[str] = ""
    scope: Argument[str] = ""
    snapshot_id: str = ""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    # The volumes that stay as they are, and the revisions in which they are stored for the new VM.
    extra_mounts: tuple[Mount, ...] = ()
    revisions: Mapping[str, str] = field(default_factory=dict)
    # The guest was dead or silent when those were stored.
    unflushed: bool = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        target = await self._target(connection, context.sandbox)
        self.object_id, self.placeholders = target.object_id, target.placeholders
        self.cold |= target.cold
        self.extra_mounts = mounts.kept_in_rollback(
            target.mounts, context.sandbox.mounts, self.cold
        )
        return await super().prepare(context, connection)

    async def _target(self, connection: Connection, sandbox: Sandbox) -> RestorePoint:
        if name := self.snapshot.strip() or sandbox.last_snapshot_id:
            found = await snapshots.require(connection, name, self.scope, [sandbox.scope])
            cold = self.cold or found.salvaged
            require_boot(f"Snapshot {name!r}", found.shape, sandbox.shape, cold)
            self.snapshot_id, self.reshapes = found.id, found.shape != sandbox.shape
            return RestorePoint(found.object_id, found.mounts, found.placeholders, found.salvaged)
        # A lost sandbox's rollback is a recovery, so it gives up as little as it can.
        find = restore_points.latest if sandbox.state is State.LOST else restore_points.first
        if point := await find(connection, sandbox):
            return point
        raise CaissonError(
            Reason.NOT_FOUND,
            f"Sandbox {sandbox.id} has no snapshot to go back to. Name one, or take one first.",
        )

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.restore.begun")
        if not self.stored:
            await self._save_kept_volumes(context)
        async with self._starting(context, self.placeholders) as sandbox:
            await context.vmm.start(sandbox, self.object_id, self._kept(sandbox), self.cold)
        await self._note_rewind(context)
        outcome = replace(sandbox, object_id=self.object_id)
        return await self._succeed(context, outcome, self._kept(sandbox), self._detail(sandbox))

    def _kept(self, sandbox: Sandbox) -> list[Mount]:
        paths = {mount.path for mount in self.extra_mounts}
        return [mount for mount in sandbox.mounts if mount.path in paths]

    async def _save_kept_volumes(self, context: OperationContext) -> None:
        """A volume that the snapshot lacks stays as it is, so the new VM needs it stored."""
        kept = mounts.written(self._kept(context.sandbox))
        if not kept or not self.previous_worker_id:
            return
        self.revisions = mounts.new_revisions(kept)
        await context.name_objects(self.revisions.values())
        before = await self._on_previous_worker(context)
        try:
            flushed = await context.vmm.save_volumes(before, self.revisions, leave_paused=True)
        except CaissonError as error:
            if error.reason != Reason.NOT_RESIDENT or context.sandbox.state is not State.LOST:
                raise
        else:
            self.stored, self.unflushed = True, not flushed
            await record_revisions(context, self.revisions)

    def _detail(self, sandbox: Sandbox) -> str:
        """Names the snapshot, and says what became of each volume that the sandbox writes."""
        kept = "stays as it was"
        if self.unflushed:
            kept = "is as after a power cut, since the guest did not flush its disks"
        elif self.previous_worker_id and not self.stored:
            kept = "is as last saved, since the sandbox's disks were gone"
        notes = (
            f"volume {mount.volume!r} {kept if mount in self._kept(sandbox) else 'went back too'}"
            for mount in mounts.written(sandbox.mounts)
        )
        return "; ".join(filter(None, (self.snapshot_id, *notes)))
