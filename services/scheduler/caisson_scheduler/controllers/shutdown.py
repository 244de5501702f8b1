"""Empties the workers before Caisson is stopped."""

import asyncio

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.db import pools, sandboxes, workers
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.operations.suspend import Suspend

_SUSPEND = Suspend(reason="Caisson was stopped", wake_after_start=True)


async def reopen(database: Database, clustered: bool) -> None:
    """At each start. Warm VMs are dropped, since they may be from before an upgrade."""
    async with database.transaction() as connection:
        await workers.set_quiesced(connection, False)
        # In a cluster, a replica's start says nothing about the workers.
        if not clustered:
            await pools.remove_all(connection)


async def quiesce(
    database: Database, lifecycle: Lifecycle, reconciler: Reconciler, at_once: int
) -> dict[str, str]:
    """Returns the cause for each sandbox that could not be suspended."""
    async with database.transaction() as connection:
        await workers.set_quiesced(connection, True)
        await pools.remove_all(connection)
    # No sandbox can get a VM from here on, so this list is complete.
    ids = await database.query(sandboxes.with_vms)
    failures: dict[str, str] = {}
    slots = asyncio.Semaphore(at_once)

    async def suspend(sandbox_id: str) -> None:
        try:
            async with slots:
                await lifecycle.perform(sandbox_id, _SUSPEND)
        except CaissonError as error:
            if error.reason not in (Reason.SANDBOX_NOT_FOUND, Reason.SANDBOX_LOST):
                failures[sandbox_id] = error.message

    await asyncio.gather(*map(suspend, ids))
    online = [worker for worker in await database.query(workers.load) if worker.online]
    for worker in online:
        with ignoring_refusal("reconcile"):
            await reconciler.reconcile_worker(worker)
    return failures
