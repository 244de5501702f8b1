"""Pausing, unpausing and suspending."""

from dataclasses import replace

from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import objects, sandboxes, volumes
from caisson_scheduler.model.mounts import revised, written
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.operations.retry import despite_refusal
from caisson_scheduler.operations.steps.run import Run


async def pause(run: Run) -> Sandbox:
    await failpoint("scheduler.pause.begun")
    await run.backends.machines.pause(run.sandbox, run.operation.min_idle_seconds)
    await failpoint("scheduler.pause.paused")
    return await run.succeed(run.sandbox)


async def unpause(run: Run) -> Sandbox:
    await failpoint("scheduler.unpause.begun")
    await run.backends.machines.unpause(run.sandbox)
    await failpoint("scheduler.unpause.unpaused")
    return await run.succeed(run.sandbox)


async def suspend(run: Run) -> Sandbox:
    if not run.operation.stored:
        await _store(run)
    # From here the image is the sandbox, and there is no way back.
    await failpoint("scheduler.suspend.recorded")
    with despite_refusal("destroy"):
        await run.backends.machines.destroy(run.sandbox)
    await failpoint("scheduler.suspend.destroyed")
    outcome = replace(run.sandbox, worker_id=None)
    with despite_refusal("grant"):
        await run.backends.grants.issue(outcome)
    return await run.succeed(outcome)


async def _store(run: Run) -> None:
    await failpoint("scheduler.suspend.begun")
    # New ids at each attempt: the VM may have run on since an earlier one stored something.
    await run.name_objects(image=True, volumes=written(run.sandbox.mounts))
    await failpoint("scheduler.suspend.named")
    stored_bytes = await run.backends.machines.snapshot(run.sandbox, hold=True)
    await failpoint("scheduler.suspend.stored")
    operation = replace(run.operation, stored=True)
    stored = replace(
        run.sandbox,
        operation=operation,
        image_id=operation.image_id,
        mounts=revised(run.sandbox.mounts, operation.revisions),
    )
    async with run.backends.database.transaction() as connection:
        stored = await sandboxes.advance(connection, stored)
        await objects.describe(connection, operation.image_id, stored_bytes, stored.mounts)
        await volumes.set_revisions(connection, stored.mounts)
    run.sandbox = stored
