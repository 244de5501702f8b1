"""Empties the workers before Caisson is stopped."""

import asyncio

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.db import pools, sandboxes, workers
from caisson_scheduler.model.states import Action
from caisson_scheduler.operations import calls
from caisson_scheduler.operations.begin import Call, Transitions
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.retry import despite_refusal

_SUSPEND = Call(Action.SUSPEND, reason="Caisson was stopped", detail=calls.suspend_for_stop)


async def reopen(backends: Backends) -> None:
    """At each start. Warm VMs are dropped, since they may be from before an upgrade."""
    async with backends.database.transaction() as connection:
        await workers.set_quiesced(connection, False)
        # In a cluster, a replica's start says nothing about the workers.
        if not backends.cluster.enabled:
            await pools.remove_all(connection)


async def quiesce(backends: Backends, moves: Transitions, reconciler: Reconciler) -> dict[str, str]:
    """Returns the cause for each sandbox that could not be suspended."""
    async with backends.database.transaction() as connection:
        await workers.set_quiesced(connection, True)
        await pools.remove_all(connection)
    # No sandbox can get a VM from here on, so this list is complete.
    async with backends.database.connection() as connection:
        ids = await sandboxes.with_machines(connection)
    failures: dict[str, str] = {}
    slots = asyncio.Semaphore(backends.settings.parallel_machines)

    async def suspend(sandbox_id: str) -> None:
        try:
            async with slots:
                await moves.perform(sandbox_id, _SUSPEND)
        except CaissonError as error:
            if error.reason not in (Reason.SANDBOX_NOT_FOUND, Reason.SANDBOX_LOST):
                failures[sandbox_id] = error.message

    await asyncio.gather(*map(suspend, ids))
    async with backends.database.connection() as connection:
        online = [worker for worker in await workers.load(connection) if worker.online]
    for worker in online:
        with despite_refusal("survey"):
            await reconciler.survey(worker)
    return failures
