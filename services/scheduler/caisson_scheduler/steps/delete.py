"""Ending a sandbox. If its volumes cannot be stored, it is left as it was."""

from dataclasses import replace

from caisson_lib.faults import fault_point
from caisson_scheduler.mounts import writable
from caisson_scheduler.outages import despite_refusal
from caisson_scheduler.records import Sandbox
from caisson_scheduler.steps.run import Run, revised
from caisson_scheduler.store import sandboxes, volumes

_UNSAVED = "its disks were gone, so its volumes are as they were when last saved"


async def delete(run: Run) -> Sandbox:
    await fault_point("scheduler.delete.begun")
    mounts, detail = run.sandbox.mounts, ""
    if run.sandbox.worker_id and writable(mounts):
        if not run.operation.revisions:
            await run.name_objects(image=False)
        await fault_point("scheduler.delete.named")
        if await run.backends.machines.destroy(run.sandbox, run.operation.revisions):
            mounts = revised(mounts, run.operation.revisions)
        else:
            detail = _UNSAVED
    elif run.sandbox.worker_id:
        with despite_refusal("destroy"):
            await run.backends.machines.destroy(run.sandbox)
    await fault_point("scheduler.delete.destroyed")
    with despite_refusal("revoke"):
        await run.backends.grants.revoke(run.sandbox)
    await fault_point("scheduler.delete.revoked")
    outcome = replace(run.sandbox, worker_id=None, image_id=None)
    if not mounts:
        return await run.succeed(outcome)
    async with run.backends.database.transaction() as connection:
        await sandboxes.lock(connection, [run.sandbox])
        await volumes.set_revisions(connection, mounts)
        await volumes.detach(connection, outcome.id)
        return await run.succeed_in(connection, outcome, detail)
