"""Ending a sandbox. If its volumes cannot be stored, it is left as it was."""

from dataclasses import replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import sandboxes, volumes
from caisson_scheduler.model.mounts import revised, written
from caisson_scheduler.model.records import Mount, Sandbox
from caisson_scheduler.operations.retry import despite_refusal
from caisson_scheduler.operations.steps.run import Run

_UNSAVED = "its disks were gone, so its volumes are as they were when last saved"
_DISCARDED = "its volumes are as they were when last saved, as was asked"
_UNFLUSHED = "its guest did not flush its disks, so its volumes are as after a power cut"
_WAY_OUT = "Or give up what it wrote to its volumes, with `caisson rm --discard-volume-changes`."


async def _save_and_destroy(run: Run) -> tuple[tuple[Mount, ...], str]:
    """Its mounts with their new revisions, and what its user should know about those."""
    if not run.operation.revisions:
        await run.name_objects(image=False, volumes=written(run.sandbox.mounts))
    await failpoint("scheduler.delete.named")
    try:
        done = await run.backends.machines.destroy(run.sandbox, run.operation.revisions)
    except CaissonError as error:
        if error.reason == Reason.DISK_FULL:
            raise CaissonError(error.reason, f"{error.message} {_WAY_OUT}") from None
        raise
    if not done.volumes_stored:
        return run.sandbox.mounts, _UNSAVED
    return revised(run.sandbox.mounts, run.operation.revisions), _UNFLUSHED * done.unflushed


async def delete(run: Run) -> Sandbox:
    await failpoint("scheduler.delete.begun")
    mounts, detail = run.sandbox.mounts, ""
    if run.sandbox.worker_id and written(mounts) and not run.operation.discards_volume_changes:
        mounts, detail = await _save_and_destroy(run)
    elif run.sandbox.worker_id:
        detail = _DISCARDED if written(mounts) else ""
        with despite_refusal("destroy"):
            await run.backends.machines.destroy(run.sandbox)
    await failpoint("scheduler.delete.destroyed")
    with despite_refusal("revoke"):
        await run.backends.grants.revoke(run.sandbox)
    await failpoint("scheduler.delete.revoked")
    outcome = replace(run.sandbox, worker_id=None, image_id=None)
    if not mounts:
        return await run.succeed(outcome)
    async with run.backends.database.transaction() as connection:
        await sandboxes.lock(connection, [run.sandbox])
        await volumes.set_revisions(connection, mounts)
        if run.sandbox.worker_id and mounts == run.sandbox.mounts:  # Nothing was stored.
            await volumes.note_rewind(connection, mounts)
        await volumes.detach(connection, outcome.id)
        return await run.succeed_in(connection, outcome, detail)
