"""Delete: ends a sandbox. If its volumes cannot be stored, it is left as it was."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.db import RacedError, leases, sandboxes, volumes
from caisson_scheduler.engine.operation import Argument, Operation, OperationContext
from caisson_scheduler.model import mounts
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb

_UNSAVED = "its disks were gone, so its volumes are as they were when last saved"
_DISCARDED = "its volumes are as they were when last saved, as was asked"
_UNFLUSHED = "its guest did not flush its disks, so its volumes are as after a power cut"
_WAY_OUT = "Or give up what it wrote to its volumes, with `caisson rm --discard-volume-changes`."


@dataclass(kw_only=True)
class Delete(Operation):
    verb = Verb.DELETE
    if_lease_lapsed: Argument[bool] = False
    discards_volume_changes: bool = False
    revisions: Mapping[str, str] = field(default_factory=dict)

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        # A renewal does not raise the version, and may have come while the delete was queued.
        if self.if_lease_lapsed and not await leases.has_lapsed(connection, context.sandbox.id):
            raise RacedError
        return []

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.delete.begun")
        sandbox = context.sandbox
        final, detail, writes = sandbox.mounts, "", mounts.written(sandbox.mounts)
        if sandbox.worker_id and writes and not self.discards_volume_changes:
            final, detail = await self._save_and_destroy(context)
        elif sandbox.worker_id:
            detail = _DISCARDED if writes else ""
            with ignoring_refusal("destroy"):
                await context.vmm.destroy(sandbox)
        await failpoint("scheduler.delete.destroyed")
        with ignoring_refusal("revoke"):
            await context.vault.revoke_grant(sandbox)
        await failpoint("scheduler.delete.revoked")
        outcome = replace(sandbox, worker_id=None, object_id=None)
        if not final:
            return await context.succeed(outcome)
        async with context.database.transaction() as connection:
            await sandboxes.lock(connection, [sandbox])
            await volumes.set_revisions(connection, final)
            if sandbox.worker_id and final == sandbox.mounts:  # Nothing was stored.
                await volumes.note_rewind(connection, final)
            await volumes.detach(connection, sandbox.id)
            return await context.succeed_in(connection, outcome, detail)

    async def _save_and_destroy(self, context: OperationContext) -> tuple[tuple[Mount, ...], str]:
        """Its mounts with their new revisions, and what its user should know about those."""
        if not self.revisions:
            self.revisions = mounts.new_revisions(mounts.written(context.sandbox.mounts))
            await context.name_objects(self.revisions.values())
        await failpoint("scheduler.delete.named")
        try:
            done = await context.vmm.destroy(context.sandbox, self.revisions)
        except CaissonError as error:
            if error.reason == Reason.DISK_FULL:
                raise CaissonError(error.reason, f"{error.message} {_WAY_OUT}") from None
            raise
        if not done.volumes_stored:
            return context.sandbox.mounts, _UNSAVED
        return mounts.revised(context.sandbox.mounts, self.revisions), _UNFLUSHED * done.unflushed
