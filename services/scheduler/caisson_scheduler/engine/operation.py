"""What every verb's record has, and the writes that record an operation's progress and its end.

A record holds all that another scheduler needs to finish or undo the work. It is stored as JSON,
which replicas of other releases read too. So no field's name or default may change.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter

from caisson_lib.base.errors import CaissonError
from caisson_lib.database import Connection, Database
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import checkpoints, idempotency, objects, sandboxes
from caisson_scheduler.model import drift
from caisson_scheduler.model.checkpoints import on_loss
from caisson_scheduler.model.placement import Placement
from caisson_scheduler.model.records import Sandbox, StoredOperation
from caisson_scheduler.model.states import RESIDENT, TABLE, State, Transition, Verb, lost
from caisson_scheduler.model.timers import restarts_deadline
from caisson_scheduler.placement.failover import Failover
from caisson_scheduler.placement.worker_cache import WorkerCache

T = TypeVar("T")
# A field that only `prepare` and `place` read, and so is not stored.
Argument = Annotated[T, Field(exclude=True)]

_adapter = cache(TypeAdapter)


@dataclass(kw_only=True)
class Operation(ABC):
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    verb: ClassVar[Verb]
    # It makes sandboxes, which no one would know of if it were finished without its caller.
    needs_caller: ClassVar[bool] = False
    id: str = ""
    # Why it happens, if no call asked for it.
    reason: str = ""

    async def prepare(self, context: "OperationContext", connection: Connection) -> list[str]:
        """Fills in the record, or refuses. Returns the ids of what it will make."""
        return []

    async def place(
        self, context: "OperationContext", connection: Connection, failover: Failover
    ) -> list[Placement]:
        """Reserves capacity for its VMs. Like `prepare`, in the transaction that records it."""
        return []

    def transition(self, before: State) -> Transition:
        return TABLE[before][self.verb]

    @abstractmethod
    async def run(self, context: "OperationContext") -> Sandbox:
        """Can be repeated from the start at any point, by any scheduler, from the stored record.

        It raises an outage to be run again, and any other error to be undone.
        """

    async def undo(self, context: "OperationContext", error: CaissonError) -> CaissonError:
        """Puts the sandbox back as it was. Returns what to raise."""
        return await context.fail(error)

    def dump(self) -> StoredOperation:
        fields = _adapter(type(self)).dump_python(self, mode="json", exclude_defaults=True)
        return StoredOperation(self.id, self.verb, fields)

    @classmethod
    def load(cls, stored: StoredOperation) -> Self:
        operation: Self = _adapter(cls).validate_python(stored.fields)
        return operation


@dataclass(kw_only=True)
class ObjectOperation(Operation):
    # The object in the store that it reads or writes.
    object_id: str = ""
    # What it has to write is in the store.
    stored: bool = False


@dataclass
class OperationContext:
    database: Database
    vmm: VmmClient
    vault: VaultClient
    worker_cache: WorkerCache
    replica_id: int
    settings: SchedulerSettings
    # As last read or written.
    sandbox: Sandbox
    operation: Operation
    # This scheduler has asked a worker for the operation's VM.
    asked_to_start: bool = False

    @asynccontextmanager
    async def advance(self, sandbox: Sandbox | None = None) -> AsyncIterator[Connection]:
        """Stores the record as it now is, in one transaction with the block's own writes."""
        sandbox = replace(sandbox or self.sandbox, operation=self.operation.dump())
        async with self.database.transaction() as connection:
            sandbox = await sandboxes.advance(connection, sandbox)
            yield connection
        self.sandbox = sandbox

    async def name_objects(self, ids: Iterable[str]) -> None:
        """Records the ids of objects before they are written, so that none is ever untracked."""
        async with self.advance() as connection:
            await objects.hold_new(connection, self.sandbox.id, list(ids))
            if self.sandbox.checkpoint_seconds:
                await checkpoints.note_other_save(connection, self.sandbox.id)

    async def succeed(self, outcome: Sandbox, detail: str = "", least_timeout: int = 0) -> Sandbox:
        return await self.database.query(self.succeed_in, outcome, detail, least_timeout)

    async def succeed_in(
        self, connection: Connection, outcome: Sandbox, detail: str = "", least_timeout: int = 0
    ) -> Sandbox:
        before, reason = self.sandbox.state, self.operation.reason
        after, event, _ = self.operation.transition(before)
        if after is not before or outcome.epoch != self.sandbox.epoch:
            wake = outcome.wake_after_start and after is State.SUSPENDED
            outcome = replace(outcome, state=after, state_reason=reason, wake_after_start=wake)
            outcome = replace(outcome, preempted=outcome.preempted if wake else None)
        # Neither a crash nor a preemption gives a sandbox more time.
        restarts = restarts_deadline(self.sandbox.timed_as, outcome.timed_as)
        if restarts and self.operation.verb is not Verb.RECOVER:
            deadline = outcome.timers.deadline(after, datetime.now(UTC), least_timeout)
            outcome = replace(outcome, deadline=None if outcome.wake_after_start else deadline)
        detail = "; ".join(filter(None, (reason, detail)))
        return await sandboxes.end(connection, replace(outcome, operation=None), event, detail)

    async def fail(self, error: CaissonError, quiet: bool = False, epoch: int = 0) -> CaissonError:
        """Ends with the sandbox as it was, or lost if its VM is gone. `epoch` is its new VM's."""
        outcome = replace(self.sandbox, operation=None)
        cause = await self._loss() if outcome.state in RESIDENT else ""
        if cause or outcome.state is State.LOST:
            # The new VM may have taken the old one's place after all. This epoch covers either.
            outcome = replace(outcome, epoch=max(outcome.epoch, epoch))
        async with self.database.transaction() as connection:
            await idempotency.forget(connection, self.operation.id)
            if cause:
                return lost(outcome.id, (await self.lose(connection, outcome, cause)).state_reason)
            event = "" if quiet else f"{self.operation.verb}_failed"
            await sandboxes.end(connection, outcome, event, error.message)
        return error

    async def lose(self, connection: Connection, outcome: Sandbox, cause: str) -> Sandbox:
        """Ends with the sandbox lost, and settles whether it comes back. Needs a transaction."""
        await sandboxes.lock(connection, [outcome])
        # Read again, since its first checkpoint may have ended during the operation.
        current = await sandboxes.get(connection, outcome.id)
        if current and current.checkpoint:
            most = self.settings.max_recoveries
            verdict = on_loss(current.checkpoint, cause, datetime.now(UTC), most)
            paused = outcome.state is State.PAUSED and outcome.state_reason != drift.WAITS_FOR_DISK
            await checkpoints.note_loss(connection, outcome.id, verdict, paused)
            cause = verdict.state_reason
        outcome = replace(outcome, state=State.LOST, state_reason=cause, operation=None)
        return await sandboxes.end(connection, outcome, "lost", cause)

    async def _loss(self) -> str:
        """Why the VM is gone, if it is. If not, puts it back in the sandbox's state."""
        with ignoring_refusal("align"):
            status = await self.vmm.status(self.sandbox)
            if status is None or drift.has_ended(status):
                return drift.loss_reason(status)
            if drift.contradicts(status, self.sandbox.state):
                await self.vmm.align(self.sandbox)
        return ""
