"""Starting a new sandbox. One whose caller was never answered is removed, not finished."""

from contextlib import suppress
from dataclasses import replace

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.db import idempotency, sandboxes, starts
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.failover import connect_first, starting_on
from caisson_scheduler.operations.retry import is_outage
from caisson_scheduler.operations.steps.run import Run


class SpoiltWarmMachineError(CaissonError):
    """The claimed VM is of no use. The create can be tried again without the pool."""


async def start(backends: Backends, sandbox: Sandbox, image_id: str) -> Sandbox:
    """Gives a new sandbox its grant and its VM."""
    operation = sandbox.under_way
    sandbox = await backends.grants.issue(sandbox, operation.placeholders)
    await failpoint("scheduler.create.granted")
    if not sandbox.from_pool:
        await connect_first(backends, sandbox.worker_id or "", sandbox.address)
        with starting_on(sandbox.worker_id or "", backends.fleet):
            await backends.machines.start(sandbox, image_id, operation.extra_mounts, operation.cold)
    else:
        try:
            await backends.machines.bind(sandbox)
        except CaissonError as error:
            if is_outage(error):
                raise
            raise SpoiltWarmMachineError(error.reason, error.message) from None
    await failpoint("scheduler.create.started")
    return replace(sandbox, image_id=image_id or None)


async def create(run: Run) -> Sandbox:
    await failpoint("scheduler.create.begun")
    started = await start(run.backends, run.sandbox, run.operation.image_id)
    if not started.image_id:
        return await run.succeed(started)
    async with run.backends.database.transaction() as connection:
        await sandboxes.lock(connection, [run.sandbox])
        return await finish(run, connection, started)


async def finish(run: Run, connection: Connection, started: Sandbox, detail: str = "") -> Sandbox:
    """Ends the creation of a sandbox that was started from an image."""
    await starts.insert(connection, started)
    copies = (f"it has a private copy of {m.volume!r}" for m in started.mounts if m.private_copy)
    return await run.succeed_in(connection, started, "; ".join(filter(None, (detail, *copies))))


async def discard(backends: Backends, sandbox: Sandbox) -> None:
    # Without its record the machine is a stray, which the reconciler destroys when it can.
    with suppress(CaissonError):
        await backends.machines.destroy(sandbox)
    await backends.grants.revoke(sandbox)
    async with backends.database.transaction() as connection:
        await idempotency.forget(connection, sandbox.under_way.id)
        await sandboxes.discard(connection, sandbox.id)


async def undo_create(run: Run, error: CaissonError) -> CaissonError:
    await discard(run.backends, run.sandbox)
    return error
