"""Gives a sandbox a new VM: from an image, or from the disks that a lost one left.

A worker keeps the old VM and its disks until the new one runs, so a failure loses nothing.
"""

from dataclasses import replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import sandboxes, volumes, workers
from caisson_scheduler.model import mounts
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import RESIDENT, Action, State, boots_own_disks, disks_gone
from caisson_scheduler.operations.failover import connect_first, starting_on
from caisson_scheduler.operations.retry import despite_refusal
from caisson_scheduler.operations.steps.run import Run
from caisson_scheduler.operations.steps.save import record_revisions


async def restore(run: Run) -> Sandbox:
    await failpoint("scheduler.restore.begun")
    recovers = boots_own_disks(run.sandbox.state, run.operation.action)
    in_place = recovers and run.sandbox.worker_id == run.operation.previous_worker_id
    if not in_place and not run.operation.stored:
        await (_copy_disks(run) if recovers else _save_kept_volumes(run))
    operation = run.operation
    outcome = await run.backends.grants.issue(run.sandbox, operation.placeholders)
    await failpoint("scheduler.restore.granted")
    outcome = replace(outcome, epoch=operation.epoch)
    cold = operation.cold or operation.action is Action.COLD_RESUME
    extra = [mount for mount in outcome.mounts if mount.path in _kept_paths(run)]
    # A sandbox that has a VM is rolled back where it is.
    worker_id, movable = outcome.worker_id or "", outcome.state not in RESIDENT
    # The epoch is the turn in which the operation began: in a later one, another may have asked.
    if movable and outcome.turn == operation.epoch and not run.asked_to_start:
        await connect_first(run.backends, worker_id, outcome.address)
    run.asked_to_start = True
    with starting_on(worker_id, run.backends.fleet, movable):
        if in_place:
            await _boot_in_place(run, outcome)
        else:
            await run.backends.machines.start(outcome, operation.image_id, extra, cold)
    await failpoint("scheduler.restore.started")
    if not recovers:  # A recovered sandbox can still go back to its last suspension.
        outcome = replace(outcome, image_id=operation.image_id)
    await _note_rewind(run)
    return await run.succeed(outcome, _detail(run))


async def undo_restore(run: Run, error: CaissonError) -> CaissonError:
    run.sandbox = replace(run.sandbox, worker_id=run.operation.previous_worker_id)
    with despite_refusal("grant"):
        await run.backends.grants.issue(run.sandbox)
    await _note_rewind(run)  # The new VM may have replaced the old one all the same.
    return await run.fail(error)


async def _note_rewind(run: Run) -> None:
    """Once the old VM takes no more writes, and before a save that waits its turn can end."""
    if run.operation.action is Action.ROLLBACK and mounts.written(run.sandbox.mounts):
        async with run.backends.database.connection() as connection:
            await volumes.note_rewind(connection, run.sandbox.mounts)


async def _boot_in_place(run: Run, outcome: Sandbox) -> None:
    try:
        await run.backends.machines.boot_own_disks(outcome)
    except CaissonError as error:
        raise (disks_gone(outcome.id) if error.reason == Reason.NOT_FOUND else error) from None


async def _copy_disks(run: Run) -> None:
    """Takes a lost sandbox's disks through the store, to a worker that can boot them."""
    await run.name_objects(image=True, volumes=())
    before = await _as_placed_before(run)
    try:
        await run.backends.machines.snapshot(before, hold=True)
    except CaissonError as error:
        if error.reason == Reason.NOT_RESIDENT:
            raise disks_gone(before.id, worker_lost=not before.address) from None
        raise
    stored = replace(run.sandbox, operation=replace(run.operation, stored=True))
    async with run.backends.database.connection() as connection:
        run.sandbox = await sandboxes.advance(connection, stored)


async def _save_kept_volumes(run: Run) -> None:
    """A volume that the image does not hold stays as it is, so the new VM needs it stored."""
    kept = [mount for mount in mounts.written(run.sandbox.mounts) if mount.path in _kept_paths(run)]
    if not kept or not run.operation.previous_worker_id:
        return
    await run.name_objects(image=False, volumes=kept)
    before = await _as_placed_before(run)
    try:
        flushed = await run.backends.machines.save_volumes(before, hold=True)
    except CaissonError as error:
        if error.reason != Reason.NOT_RESIDENT or run.sandbox.state is not State.LOST:
            raise
    else:
        await record_revisions(run, unflushed=not flushed)


async def _as_placed_before(run: Run) -> Sandbox:
    async with run.backends.database.connection() as connection:
        found = await workers.load(connection, [run.operation.previous_worker_id or ""])
    address = next((worker.report.address for worker in found if not worker.lost), "")
    return replace(run.sandbox, address=address)


def _kept_paths(run: Run) -> set[str]:
    return {mount.path for mount in run.operation.extra_mounts}


def _detail(run: Run) -> str:
    """A rollback names its snapshot, and says what became of each volume that it writes."""
    if run.operation.action is not Action.ROLLBACK:
        return ""
    saved = run.operation.stored or not run.operation.previous_worker_id
    kept = "stays as it was" if saved else "is as last saved, since the sandbox's disks were gone"
    if run.operation.unflushed:
        kept = "is as after a power cut, since the guest did not flush its disks"
    notes = (
        f"volume {mount.volume!r} {kept if mount.path in _kept_paths(run) else 'went back too'}"
        for mount in mounts.written(run.sandbox.mounts)
    )
    return "; ".join(filter(None, (run.operation.snapshot_id, *notes)))
