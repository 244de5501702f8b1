"""Fork: captures a sandbox as a snapshot does, and starts copies of it. All start, or none."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_proto.api.v1.sandbox_pb2 import ForkSandboxRequest
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.db import RacedError, sandboxes, volumes
from caisson_scheduler.db.timers import bounds
from caisson_scheduler.engine.operation import Argument, OperationContext
from caisson_scheduler.model import checkpoints, lifetimes, mounts
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.placement import Placement
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb
from caisson_scheduler.operations.create import Create
from caisson_scheduler.operations.snapshot import CaptureOperation
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.failover import Failover


@dataclass(kw_only=True)
class Fork(CaptureOperation):
    verb = Verb.FORK
    needs_caller = True
    asked: Argument[ForkSandboxRequest] = field(default_factory=ForkSandboxRequest)
    fork_ids: tuple[str, ...] = ()

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        self._reuse_suspension(context.sandbox)
        self.fork_ids = tuple(new_id() for _ in range(self.asked.count or 1))
        return list(self.fork_ids)

    async def place(
        self, context: OperationContext, connection: Connection, failover: Failover
    ) -> list[Placement]:
        parent, owner = context.sandbox, context.replica_id
        limits = await bounds(connection, parent.scope)
        timers = lifetimes.at_creation(parent.timers, self.asked.timers, limits)
        # Locks volumes before the fleet and the fleet before sandboxes, as a create does.
        ids = [mount.volume_id for mount in parent.mounts]
        locked = await volumes.lock(connection, ids, "") if ids else {}
        source = replace(parent, preempted=None)
        request = await reservation.to_restore(connection, source, self.object_id)
        placements = await failover.reserve(connection, request, parent.scope, len(self.fork_ids))
        # Or its volumes' revisions may be gone, along with the parent.
        await sandboxes.lock_unchanged(connection, parent)
        # Each asks the vault for what its parent has, under today's ceilings.
        draft = replace(
            parent,
            parent_id=parent.id,
            timers=timers,
            lease_seconds=0,
            checkpoint_seconds=checkpoints.interval(parent.checkpoint_seconds, self.asked.timers),
            ingress=parent.ingress.for_fork(self.asked.ingress),
            grant=Grant(scope=parent.scope),
            mounts=tuple(mounts.of_fork(m, locked.get(m.volume_id)) for m in parent.mounts),
            operation=self._create(parent).dump(),
        )
        for fork_id, (worker, _) in zip(self.fork_ids, placements, strict=True):
            await sandboxes.insert(connection, replace(draft, id=fork_id), worker.id, owner)
            await volumes.attach(connection, fork_id, draft.mounts)
        return placements

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.fork.begun")
        await self._capture(context)
        await failpoint("scheduler.fork.captured")
        parent, forks = context.sandbox, await self._forks(context)
        if len(forks) != len(self.fork_ids):
            raise RacedError
        create = self._create(parent)
        await _for_each(context, forks, lambda fork: create.start(fork, self.object_id))
        await failpoint("scheduler.fork.started")
        async with context.database.transaction() as connection:
            await sandboxes.lock(connection, [parent, *(fork.sandbox for fork in forks)])
            for fork in forks:
                await create.finish(fork, connection, f"forked from {parent.id}")
            return await context.succeed_in(connection, parent, " ".join(self.fork_ids))

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        forks = await self._forks(context)
        await _for_each(context, forks, lambda fork: fork.operation.undo(fork, error))
        if self.object_id:
            # A write may still be under way, and would outlive its record. This waits for it.
            with ignoring_refusal("capture"):
                await self._capture(context)
        return await context.fail(error)

    def _create(self, parent: Sandbox) -> Create:
        """The operation of each fork."""
        return Create(id=self.id, placeholders=dict(parent.grant.placeholders))

    async def _forks(self, context: OperationContext) -> list[OperationContext]:
        found = await context.database.query(sandboxes.get_many, self.fork_ids)
        forks = [fork for fork in found if fork.operation and fork.operation.id == self.id]
        return [replace(context, sandbox=f, operation=self._create(context.sandbox)) for f in forks]


async def _for_each(
    context: OperationContext,
    forks: Sequence[OperationContext],
    step: Callable[[OperationContext], Awaitable[object]],
) -> None:
    """Several at a time. After a failure none is begun, and those under way are awaited."""
    waiting = list(reversed(forks))

    async def work() -> None:
        try:
            while waiting:
                await step(waiting.pop())
        finally:
            waiting.clear()

    tasks = (work() for _ in range(context.settings.parallel_machines))
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if result is not None:
            raise result
