"""One scheduler's turn at an operation, and the steps that several operations share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.db import idempotency, objects, sandboxes
from caisson_scheduler.model import drift
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Mount, Operation, Sandbox, now
from caisson_scheduler.model.states import RESIDENT, TABLE, Action, Move, State, lost
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.retry import despite_refusal


@dataclass
class Run:
    backends: Backends
    # As last read or written.
    sandbox: Sandbox
    # Its worker has been asked for a VM in this turn.
    asked_to_start: bool = False

    @property
    def operation(self) -> Operation:
        return self.sandbox.under_way

    @property
    def move(self) -> Move:
        return TABLE[self.sandbox.state][self.operation.action]

    async def name_objects(self, image: bool, volumes: Sequence[Mount]) -> None:
        """Records ids for an image and for revisions of volumes, before they are written."""
        revisions = {mount.path: new_id() for mount in volumes}
        operation = replace(self.operation, revisions=revisions)
        ids = [*revisions.values()]
        if image:
            operation = replace(operation, image_id=new_id())
            ids.append(operation.image_id)
        async with self.backends.database.transaction() as connection:
            named = await sandboxes.advance(connection, replace(self.sandbox, operation=operation))
            await objects.hold_new(connection, named.id, ids)
        self.sandbox = named

    async def succeed(self, outcome: Sandbox, detail: str = "") -> Sandbox:
        async with self.backends.database.connection() as connection:
            return await self.succeed_in(connection, outcome, detail)

    async def succeed_in(
        self, connection: Connection, outcome: Sandbox, detail: str = ""
    ) -> Sandbox:
        move, reason = self.move, self.operation.reason
        if move.to is not self.sandbox.state or self.operation.epoch:
            wake = self.operation.wake_after_start
            outcome = replace(outcome, state=move.to, state_reason=reason, wake_after_start=wake)
        if _moves_deadline(self.sandbox.state, move.to):
            deadline = outcome.timers.deadline(move.to, now(), self.operation.least_timeout)
            outcome = replace(outcome, deadline=None if outcome.wake_after_start else deadline)
        detail = "; ".join(filter(None, (reason, detail)))
        outcome = replace(outcome, operation=None)
        return await sandboxes.end(connection, outcome, move.event, detail)

    async def fail(self, error: CaissonError) -> CaissonError:
        """Ends with the sandbox as it was, or lost if its VM is gone. Returns what to raise."""
        outcome, operation = replace(self.sandbox, operation=None), self.operation
        in_use = operation.min_idle_seconds and error.reason == Reason.WRONG_STATE
        event = "" if in_use or operation.action is Action.ALIGN else f"{operation.action}_failed"
        detail = error.message
        if outcome.state in RESIDENT and (detail_of_loss := await self._loss()):
            event, detail = "lost", detail_of_loss
            outcome = replace(outcome, state=State.LOST, state_reason=detail)
            error = lost(outcome.id, detail)
        if outcome.state is State.LOST:
            # The new VM may have taken the old one's place after all. This epoch claims either.
            outcome = replace(outcome, epoch=max(outcome.epoch, operation.epoch))
        async with self.backends.database.transaction() as connection:
            await idempotency.forget(connection, operation.id)
            await sandboxes.end(connection, outcome, event, detail)
        return error

    async def _loss(self) -> str:
        """Why the VM is gone, if it is. If not, puts it back in the sandbox's state."""
        machines = self.backends.machines
        with despite_refusal("align"):
            status = await machines.status(self.sandbox)
            if status is None or drift.has_ended(status):
                return drift.loss_reason(status)
            if drift.contradicts(status, self.sandbox.state):
                paused = self.sandbox.state is State.PAUSED
                await (machines.pause(self.sandbox) if paused else machines.unpause(self.sandbox))
        return ""


def _moves_deadline(before: State, after: State) -> bool:
    """A pause does not stop the timeout."""
    started = after is State.RUNNING and before not in (State.RUNNING, State.PAUSED)
    return started or (after is State.SUSPENDED and before is not State.SUSPENDED)
