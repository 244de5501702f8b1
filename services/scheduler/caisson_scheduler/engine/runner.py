"""Drives operations to their end, whoever began them.

An operation is recorded in its sandbox's row before anything is done, with the id of the
replica that drives it. If that replica dies, or gives up during an outage, the reconciler or
the next call for the sandbox takes the operation over and goes on with it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import within
from caisson_lib.observability.instrument import Step, expect_steps
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_scheduler.clients.retry import RETRY_SECONDS, is_outage
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import RacedError, idempotency, sandboxes
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.db.replicas import ReplicaSession
from caisson_scheduler.engine.operation import Operation, OperationContext
from caisson_scheduler.model.ids import is_name
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb
from caisson_scheduler.placement.worker_cache import WorkerCache

log = logging.getLogger(__name__)
T = TypeVar("T")

_INTERRUPTED = "The call was interrupted by a restart of the scheduler. Try again."


@dataclass
class OperationRunner:
    verbs: Mapping[Verb, type[Operation]]
    settings: SchedulerSettings
    database: Database
    session: ReplicaSession
    vmm: VmmClient
    vault: VaultClient
    worker_cache: WorkerCache
    tasks: Tasks

    def __post_init__(self) -> None:
        # Ids of the operations that a task of this process is driving, or is about to record.
        self._driving: set[str] = set()
        self._last_end = 0.0
        expect_steps("claim", *Verb)

    @property
    def quiet_seconds(self) -> float:
        return 0 if self._driving else time.monotonic() - self._last_end

    def is_driving(self, operation_id: str) -> bool:
        return operation_id in self._driving

    def context(self, sandbox: Sandbox, operation: Operation) -> OperationContext:
        clients = self.database, self.vmm, self.vault, self.worker_cache
        replica_id = self.session.replica_id
        return OperationContext(*clients, replica_id, self.settings, sandbox, operation)

    async def read(self, sandbox_id: str) -> Sandbox | None:
        if not is_name(sandbox_id):
            return None
        return await self.database.query(sandboxes.get, sandbox_id)

    async def visible(self, sandbox_id: str, scope: str) -> Sandbox:
        sandbox = await self.read(sandbox_id)
        if sandbox is None or not within(sandbox.scope, scope):
            raise CaissonError(
                Reason.SANDBOX_NOT_FOUND,
                f"There is no sandbox {sandbox_id[:64]!r}. `caisson ls` shows those that exist.",
            )
        return sandbox

    async def settled(
        self, sandbox_id: str, scope: str, enough: Callable[[Sandbox], bool] = lambda _: False
    ) -> Sandbox:
        """The sandbox, once it has no operation or only one that the caller need not wait for."""
        while True:
            change = self.session.next_change(sandbox_id)
            sandbox = await self.visible(sandbox_id, scope)
            if sandbox.operation is None or enough(sandbox):
                return sandbox
            await self._wait_or_take_over(sandbox, change)

    async def replay(self, key: IdempotencyKey | None) -> list[str] | None:
        """The ids that an earlier call with this key returned, if there was one and it worked."""
        while key:
            earlier = await self.database.query(idempotency.find, key)
            if earlier is None:
                break
            change = self.session.next_change(earlier.sandbox_id)
            sandbox = await self.read(earlier.sandbox_id)
            if sandbox and sandbox.operation and sandbox.operation.id == earlier.operation_id:
                await self._wait_or_take_over(sandbox, change)
            elif await self.database.query(idempotency.find, key) == earlier:
                return earlier.result_ids
        return None

    async def _wait_or_take_over(self, sandbox: Sandbox, change: asyncio.Event) -> None:
        if sandbox.operation and not self.is_driving(sandbox.operation.id):
            adoption = self.take_over(sandbox, self.settings.patience_seconds)
            if await asyncio.shield(self.tasks.spawn(adoption)):
                return
        await self.session.wait(change)

    async def take_over(self, sandbox: Sandbox, retry_timeout: float) -> bool:
        """Ends an operation that no one drives. False if someone does."""
        operation = sandbox.operation
        if operation is None or self.is_driving(operation.id):
            return False
        with self.driving(operation.id):
            owner = self.session.replica_id
            adopted = await self.database.query(sandboxes.adopt, sandbox, owner)
            if adopted is None or adopted.operation is None:
                return False
            fields = {"sandbox_id": sandbox.id, "action": operation.verb}
            log.info("taking over an operation", extra=fields)
            record = self.verbs[operation.verb].load(adopted.operation)
            context = self.context(adopted, record)
            try:
                await self._drive(context, retry_timeout, orphaned=True)
            except CaissonError as error:
                now = await self.read(sandbox.id)
                if now and now.operation and now.version == adopted.version:
                    raise
                log.info("operation undone", extra={**fields, "error": error.message})
            return True

    @contextmanager
    def driving(self, operation_id: str) -> Iterator[None]:
        """Enter it before recording the operation, or the reconciler may take it for an orphan."""
        self._driving.add(operation_id)
        try:
            yield
        finally:
            self._driving.discard(operation_id)
            self._last_end = time.monotonic()
            self.session.publish_soon()

    async def drive(self, sandbox: Sandbox, operation: Operation) -> Sandbox:
        """Runs an operation that the caller has just recorded, or undoes it and raises."""
        context = self.context(sandbox, operation)
        return await self._drive(context, self.settings.patience_seconds, orphaned=False)

    async def _drive(self, context: OperationContext, seconds: float, orphaned: bool) -> Sandbox:
        sandbox, verb = context.sandbox, context.operation.verb
        with Step("claim" if verb is Verb.CREATE and sandbox.from_pool else verb, sandbox.id):
            failure = CaissonError(Reason.UNAVAILABLE, _INTERRUPTED)
            with suppress(RacedError):  # Another scheduler has taken over.
                if not (orphaned and context.operation.needs_caller):
                    try:
                        return await self._retry(context, seconds, lambda op: op.run(context))
                    except CaissonError as error:
                        if is_outage(error) and not context.operation.needs_caller:
                            raise
                        failure = error
                    if ended := await self._reread(context):
                        return ended
                seconds = 0 if is_outage(failure) and not orphaned else seconds
                undone = await self._retry(context, seconds, lambda op: op.undo(context, failure))
                failure = undone if isinstance(undone, CaissonError) else failure
            raise failure

    async def _retry(
        self, context: OperationContext, seconds: float, step: Callable[[Operation], Awaitable[T]]
    ) -> T | Sandbox:
        """Repeats a step through an outage, until it or the operation ends, or `seconds` pass."""
        give_up_at: float | None = None
        while True:
            try:
                # A write that met the outage may have been committed all the same.
                if give_up_at and (ended := await self._reread(context)):
                    return ended
                return await step(context.operation)
            except CaissonError as error:
                give_up_at = give_up_at or time.monotonic() + seconds
                if not is_outage(error) or time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _reread(self, context: OperationContext) -> Sandbox | None:
        """Drops progress that was not stored. Returns the sandbox if its operation has ended."""
        sandbox = await self.read(context.sandbox.id)
        if sandbox is None or sandbox.version != context.sandbox.version:
            raise RacedError
        if sandbox.operation is None:
            return sandbox
        context.sandbox, context.operation = sandbox, context.operation.load(sandbox.operation)
        return None
