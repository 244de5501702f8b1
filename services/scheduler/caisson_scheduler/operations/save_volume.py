"""Save: stores a writer's volume as its newest revision, and lets the sandbox run on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import checkpoints, volumes
from caisson_scheduler.engine.operation import Argument, Operation, OperationContext
from caisson_scheduler.model import mounts
from caisson_scheduler.model.checkpoints import AFTER_SAVE_SECONDS
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb


@dataclass(kw_only=True)
class SaveVolume(Operation):
    verb = Verb.SAVE
    volume_id: Argument[str] = ""
    # By path. Their ids are empty until it runs.
    revisions: Mapping[str, str] = field(default_factory=dict)
    stored: bool = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        written = mounts.written(context.sandbox.mounts)
        self.revisions = {mount.path: "" for mount in written if mount.volume_id == self.volume_id}
        return []

    async def run(self, context: OperationContext) -> Sandbox:
        # A suspended sandbox's volumes are stored already.
        if context.sandbox.worker_id and not self.stored:
            # New ids at each attempt: the VM may have run on since an earlier one stored something.
            self.revisions = {path: new_id() for path in self.revisions}
            await context.name_objects(self.revisions.values())
            if not await context.vmm.save_volumes(
                context.sandbox, self.revisions, leave_paused=False
            ):
                raise CaissonError(
                    Reason.GUEST_FAULT,
                    f"Sandbox {context.sandbox.id} did not flush its disks, so its volume was not "
                    "saved. Try again.",
                )
            await failpoint("scheduler.save.stored")
            self.stored = True
            await record_revisions(context, self.revisions)
        saved = (mounts.saved(m) if m.path in self.revisions else m for m in context.sandbox.mounts)
        return await context.succeed(replace(context.sandbox, mounts=tuple(saved)))


async def record_revisions(context: OperationContext, revisions: Mapping[str, str]) -> None:
    """Makes the revisions that the operation has stored the newest of their volumes."""
    revised = mounts.revised(context.sandbox.mounts, revisions)
    async with context.advance(replace(context.sandbox, mounts=revised)) as connection:
        await volumes.set_revisions(connection, revised)
        await checkpoints.hasten(connection, context.sandbox.id, AFTER_SAVE_SECONDS)
