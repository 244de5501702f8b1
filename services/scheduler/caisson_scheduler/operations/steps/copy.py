"""Snapshots and forks. Both leave the sandbox in the state that it was in."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.db import RacedError, objects, sandboxes, snapshots
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.operations.retry import despite_refusal
from caisson_scheduler.operations.steps.create import discard, finish, start
from caisson_scheduler.operations.steps.run import Run


async def _capture(run: Run) -> None:
    """Makes sure that the operation's image is in the store. A suspended sandbox's already is."""
    if run.operation.stored:
        return
    if not run.operation.image_id:
        await run.name_objects(image=True, volumes=())
    await failpoint("scheduler.capture.named")
    stored_bytes = await run.backends.machines.snapshot(run.sandbox, hold=False)
    await failpoint("scheduler.capture.stored")
    stored = replace(run.sandbox, operation=replace(run.operation, stored=True))
    async with run.backends.database.transaction() as connection:
        stored = await sandboxes.advance(connection, stored)
        await objects.describe(connection, run.operation.image_id, stored_bytes, stored.mounts)
    run.sandbox = stored


async def snapshot(run: Run) -> Sandbox:
    await failpoint("scheduler.snapshot.begun")
    await _capture(run)
    await failpoint("scheduler.snapshot.captured")
    async with run.backends.database.transaction() as connection:
        await sandboxes.lock(connection, [run.sandbox])
        await snapshots.insert(connection, run.sandbox)
        return await run.succeed_in(connection, run.sandbox, run.operation.snapshot_id)


async def fork(run: Run) -> Sandbox:
    await failpoint("scheduler.fork.begun")
    await _capture(run)
    await failpoint("scheduler.fork.captured")
    forks = await _forks(run)
    if len(forks) != len(run.operation.fork_ids):
        raise RacedError
    started: dict[str, Sandbox] = {}

    async def start_one(fork: Sandbox) -> None:
        started[fork.id] = await start(run.backends, fork, run.operation.image_id)

    await _each(run, forks, start_one)
    await failpoint("scheduler.fork.started")
    async with run.backends.database.transaction() as connection:
        await sandboxes.lock(connection, [run.sandbox, *forks])
        for fork in forks:
            detail = f"forked from {run.sandbox.id}"
            await finish(Run(run.backends, fork), connection, started[fork.id], detail)
        return await run.succeed_in(connection, run.sandbox, " ".join(run.operation.fork_ids))


async def undo_fork(run: Run, error: CaissonError) -> CaissonError:
    await _each(run, await _forks(run), lambda fork: discard(run.backends, fork))
    if run.operation.image_id:
        # A write may still be under way, and would outlive its record. This waits for it.
        with despite_refusal("capture"):
            await _capture(run)
    return await run.fail(error)


async def _forks(run: Run) -> list[Sandbox]:
    async with run.backends.database.connection() as connection:
        forks = await sandboxes.get_many(connection, run.operation.fork_ids)
    return [fork for fork in forks if fork.operation and fork.operation.id == run.operation.id]


async def _each(
    run: Run, forks: Sequence[Sandbox], step: Callable[[Sandbox], Awaitable[None]]
) -> None:
    """Several at a time. After a failure none is begun, and those under way are awaited."""
    waiting = list(reversed(forks))

    async def work() -> None:
        try:
            while waiting:
                await step(waiting.pop())
        finally:
            waiting.clear()

    lanes = (work() for _ in range(run.backends.settings.parallel_machines))
    for result in await asyncio.gather(*lanes, return_exceptions=True):
        if result is not None:
            raise result
