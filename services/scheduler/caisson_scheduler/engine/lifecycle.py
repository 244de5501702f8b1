"""Begins an operation on a sandbox that exists: checks its state, prepares, places and records."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.retry import retry_until_worker_online
from caisson_scheduler.db import RacedError, idempotency, objects, sandboxes, wakes
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.engine.operation import ObjectOperation, Operation
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb, decide
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.failover import Failover
from caisson_scheduler.placement.queue import Queue, Ticket
from caisson_scheduler.placement.worker_cache import WorkerCache


class OperationResult(NamedTuple):
    sandbox: Sandbox
    # The snapshot or the forks that were made.
    result_ids: list[str]


@dataclass
class Lifecycle:
    runner: OperationRunner
    settings: SchedulerSettings
    database: Database
    worker_cache: WorkerCache
    tasks: Tasks
    queue: Queue

    async def perform(
        self,
        sandbox_id: str,
        draft: Operation,
        scope: str = "",
        key: IdempotencyKey | None = None,
        wait_seconds: float | None = None,
    ) -> OperationResult:
        """Waits for any operation under way first. A sandbox outside `scope` looks absent.

        One that needs room waits its turn for `wait_seconds`, or for the default time.
        """

        async def attempt(ticket: Ticket) -> OperationResult:
            while True:
                sandbox = await self.runner.settled(sandbox_id, scope)
                if (earlier := await self.runner.replay(key)) is not None:
                    return OperationResult(await self.runner.visible(sandbox_id, scope), earlier)
                with suppress(RacedError):
                    return await self._apply(sandbox, draft, key, ticket)

        patience = self.settings.patience_seconds
        with self.queue.ticket(draft.verb, key, wait_seconds) as ticket:
            return await ticket.in_turn(
                partial(retry_until_worker_online, patience, partial(attempt, ticket))
            )

    async def perform_when_room(self, sandbox_id: str, version: int, draft: Operation) -> None:
        """As `perform_if_unchanged`, but it waits for room with no deadline, before all callers."""
        with self.queue.ticket(draft.verb, None, math.inf) as ticket:
            await ticket.in_turn(
                partial(self.perform_if_unchanged, sandbox_id, version, draft, ticket)
            )

    async def perform_if_unchanged(
        self, sandbox_id: str, version: int, draft: Operation, ticket: Ticket | None = None
    ) -> None:
        """Does what was decided on at `version`, unless something has happened since."""
        sandbox = await self.runner.read(sandbox_id)
        if sandbox and sandbox.version == version and sandbox.operation is None:
            with suppress(RacedError):
                await self._apply(sandbox, draft, None, ticket)

    async def _apply(
        self, sandbox: Sandbox, draft: Operation, key: IdempotencyKey | None, ticket: Ticket | None
    ) -> OperationResult:
        if draft.verb is Verb.PAUSE and sandbox.preempted:
            await self.database.query(wakes.stay_paused, sandbox)
            return OperationResult(replace(sandbox, preempted=Preempted.PAUSED), [])
        transition = decide(sandbox.id, sandbox.state, draft.verb, sandbox.state_reason)
        if draft.verb is Verb.PAUSE and sandbox.state_reason == WAITS_FOR_DISK:
            # Without the reason, it is not resumed when there is room.
            await self.database.query(sandboxes.explain, sandbox, "")
            sandbox = replace(sandbox, state_reason="")
        if transition.noop:
            if key or sandbox.wake_after_start:
                async with self.database.transaction() as connection:
                    await idempotency.note(connection, key, new_id(), sandbox.id, [])
                    if not draft.reason:
                        await wakes.stay_suspended(connection, sandbox.id)
                        sandbox = await sandboxes.get(connection, sandbox.id) or sandbox
            return OperationResult(sandbox, [])
        if ticket:
            ticket.sandbox = sandbox
        failover = Failover(self.worker_cache, ticket)
        while True:
            with failover.attempt():
                attempt = self._record_and_drive(sandbox, draft, key, failover)
                return await self.tasks.finish(attempt)
            # The failed attempt raised the version, and left the sandbox as it was.
            undone = await self.runner.read(sandbox.id)
            if not undone or (undone.version, undone.state) != (sandbox.version + 1, sandbox.state):
                raise RacedError
            sandbox = undone

    async def _record_and_drive(
        self, sandbox: Sandbox, draft: Operation, key: IdempotencyKey | None, failover: Failover
    ) -> OperationResult:
        operation = replace(draft, id=new_id())
        context = self.runner.context(sandbox, operation)
        with self.runner.driving(operation.id):
            async with failover.placing(), self.database.transaction() as connection:
                result_ids = await operation.prepare(context, connection)
                await idempotency.note(connection, key, operation.id, sandbox.id, result_ids)
                placements = await operation.place(context, connection, failover)
                sandbox = replace(context.sandbox, operation=operation.dump())
                sandbox = await sandboxes.begin(connection, sandbox, context.replica_id)
                if isinstance(operation, ObjectOperation) and operation.object_id:
                    await objects.hold(connection, sandbox.id, operation.object_id)
            await reservation.destroy_evicted(context.vmm, placements)
            return OperationResult(await self.runner.drive(sandbox, operation), result_ids)
