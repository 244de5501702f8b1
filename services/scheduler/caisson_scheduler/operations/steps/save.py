"""Stores a writer's volume as its newest revision, and lets the sandbox run on."""

from dataclasses import replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import sandboxes, volumes
from caisson_scheduler.model import mounts
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.operations.steps.run import Run


async def save(run: Run) -> Sandbox:
    paths = run.operation.revisions.keys()
    # A suspended sandbox's volumes are stored already.
    if run.sandbox.worker_id and not run.operation.stored:
        # New ids at each attempt: the VM may have run on since an earlier one stored something.
        await run.name_objects(False, [m for m in run.sandbox.mounts if m.path in paths])
        if not await run.backends.machines.save_volumes(run.sandbox, hold=False):
            raise CaissonError(
                Reason.GUEST_FAULT,
                f"Sandbox {run.sandbox.id} did not flush its disks, so its volume was not saved. "
                "Try again.",
            )
        await failpoint("scheduler.save.stored")
        await record_revisions(run)
    saved = tuple(mounts.saved(m) if m.path in paths else m for m in run.sandbox.mounts)
    return await run.succeed(replace(run.sandbox, mounts=saved))


async def record_revisions(run: Run, unflushed: bool = False) -> None:
    """Makes the revisions that the operation has stored the newest of their volumes."""
    stored = replace(
        run.sandbox,
        operation=replace(run.operation, stored=True, unflushed=unflushed),
        mounts=mounts.revised(run.sandbox.mounts, run.operation.revisions),
    )
    async with run.backends.database.transaction() as connection:
        stored = await sandboxes.advance(connection, stored)
        await volumes.set_revisions(connection, stored.mounts)
    run.sandbox = stored
