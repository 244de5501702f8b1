"""What a resume, a cold resume, a rollback, a recovery and a resize share: starting a new VM.

A worker keeps the old VM and its disks until the new one runs, so a failure loses nothing.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import ClassVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.db import checkpoints, resizes, sandboxes, volumes, workers
from caisson_scheduler.engine.operation import Argument, ObjectOperation, OperationContext
from caisson_scheduler.model import mounts
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.placement import Placement
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import RESIDENT, State, Verb
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.failover import Failover, connect_first, starting_on


def cannot_resize(worker_id: str) -> CaissonError:
    return CaissonError(
        Reason.WRONG_STATE,
        f"Worker {worker_id} is of an earlier release, which cannot resize. Upgrade it, or "
        "suspend the sandbox first.",
    )


@dataclass(kw_only=True)
class Restore(ObjectOperation):
    fails_quietly: ClassVar[bool] = False
    # The epoch of the VM that it starts, and where the sandbox was before it was placed.
    epoch: int = 0
    previous_worker_id: str | None = None
    # Boot from the object's disks, whatever else it holds.
    cold: bool = False
    # The object may be of another shape than the sandbox. From then on, so may any of its objects.
    reshapes: bool = False
    healthy_only: Argument[bool] = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        sandbox = context.sandbox
        # No two VMs of a sandbox share an epoch, even if one of them failed to start.
        self.epoch, self.previous_worker_id = sandbox.version + 1, sandbox.worker_id
        if sandbox.state is State.SUSPENDED and not self.object_id:
            self.object_id = sandbox.object_id or ""
        return []

    async def place(
        self, context: OperationContext, connection: Connection, failover: Failover
    ) -> list[Placement]:
        if context.sandbox.state not in RESIDENT:
            return await self._reserve(context, connection, failover)
        if self.reshapes:
            for worker in await workers.load(connection, [context.sandbox.worker_id or ""]):
                if not worker.report.resizes:
                    raise cannot_resize(worker.id)
        return []

    async def _reserve(
        self, context: OperationContext, connection: Connection, failover: Failover
    ) -> list[Placement]:
        request = await self._request(connection, context.sandbox)
        if self.reshapes or await resizes.is_reshaped(connection, context.sandbox.id):
            request = replace(request, reshapes=True)
        try:
            placements = await failover.reserve(connection, request, context.sandbox.scope)
        except CaissonError:
            # The last room may have gone to this very sandbox, for another caller.
            await sandboxes.lock_unchanged(connection, context.sandbox)
            raise
        context.sandbox = reservation.placed(context.sandbox, placements[0].worker)
        return placements

    async def _request(self, connection: Connection, sandbox: Sandbox) -> PlacementRequest:
        request = await reservation.to_restore(connection, sandbox, self.object_id, self.cold)
        return replace(request, healthy_only=self.healthy_only)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        context.sandbox = replace(context.sandbox, worker_id=self.previous_worker_id)
        with ignoring_refusal("grant"):
            await context.vault.issue_grant(context.sandbox)
        await self._note_rewind(context)  # The new VM may have replaced the old one all the same.
        return await context.fail(error, self.fails_quietly, self.epoch)

    async def _succeed(
        self,
        context: OperationContext,
        outcome: Sandbox,
        extra_mounts: Sequence[Mount] = (),
        detail: str = "",
        least_timeout: int = 0,
    ) -> Sandbox:
        """Ends with the object that the new VM has started from as its checkpoint."""
        if not outcome.is_checkpointed(datetime.now(UTC)):
            return await context.succeed(outcome, detail, least_timeout)
        recovered = self.verb is Verb.RECOVER
        async with context.database.transaction() as connection:
            await checkpoints.start_from(
                connection, outcome, self.object_id, extra_mounts, self.cold, recovered
            )
            return await context.succeed_in(connection, outcome, detail, least_timeout)

    async def _note_rewind(self, context: OperationContext) -> None:
        """Once the old VM takes no more writes, and before a save that is queued can end."""
        if self.verb in (Verb.ROLLBACK, Verb.RECOVER) and mounts.written(context.sandbox.mounts):
            await context.database.query(volumes.note_rewind, context.sandbox.mounts)

    @asynccontextmanager
    async def _starting(
        self, context: OperationContext, placeholders: Mapping[str, str] | None = None
    ) -> AsyncIterator[Sandbox]:
        """Gives the sandbox with its new grant and epoch. The block asks the worker for its VM."""
        sandbox = await context.vault.issue_grant(context.sandbox, placeholders)
        await failpoint("scheduler.restore.granted")
        # A sandbox that has a VM is rolled back where it is.
        worker_id, movable = sandbox.worker_id or "", sandbox.state not in RESIDENT
        # The epoch is the version at which it began: at a later one, another may have asked.
        if movable and sandbox.version == self.epoch and not context.asked_to_start:
            await connect_first(context.vmm, context.worker_cache, worker_id, sandbox.address)
        context.asked_to_start = True
        with starting_on(worker_id, context.worker_cache, movable):
            yield replace(sandbox, epoch=self.epoch)
        await failpoint("scheduler.restore.started")

    async def _on_previous_worker(self, context: OperationContext) -> Sandbox:
        """The sandbox with the address that it had, for calls about its old VM."""
        found = await context.database.query(workers.load, [self.previous_worker_id or ""])
        address = next((worker.report.address for worker in found if not worker.lost), "")
        return replace(context.sandbox, address=address)
