"""Drives operations to their end, whoever began them.

An operation is recorded in its sandbox's row before anything is done, with the number of the
scheduler that drives it. If that scheduler dies, or gives up during an outage, the reconciler or
the next call for the sandbox takes the operation over and goes on with it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.observability.instrument import Step, expect_steps
from caisson_scheduler.db import RacedError, idempotency, sandboxes
from caisson_scheduler.db.idempotency import Request
from caisson_scheduler.model.ids import is_name
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Action
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.retry import RETRY_SECONDS, is_outage
from caisson_scheduler.operations.steps import STEPS
from caisson_scheduler.operations.steps.run import Run

log = logging.getLogger(__name__)
T = TypeVar("T")
S = TypeVar("S", Sandbox, Sandbox | None)


def _interrupted() -> CaissonError:
    return CaissonError(
        Reason.UNAVAILABLE, "The call was interrupted by a restart of the scheduler. Try again."
    )


class Operations:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        # Ids of the operations that a task of this process is driving, or is about to record.
        self._driving: set[str] = set()
        self._last_end = 0.0
        expect_steps("claim", *Action)

    @property
    def quiet_seconds(self) -> float:
        return 0 if self._driving else time.monotonic() - self._last_end

    def is_driving(self, operation_id: str) -> bool:
        return operation_id in self._driving

    async def read(self, sandbox_id: str) -> Sandbox | None:
        if not is_name(sandbox_id):
            return None
        async with self._backends.database.connection() as connection:
            return await sandboxes.get(connection, sandbox_id)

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
            change = self._backends.presence.next_change()
            sandbox = await self.visible(sandbox_id, scope)
            if sandbox.operation is None or enough(sandbox):
                return sandbox
            await self._wait_or_help(sandbox, change)

    async def replay(self, request: Request | None) -> list[str] | None:
        """The ids that an earlier call with this key returned, if there was one and it worked."""
        while request:
            change = self._backends.presence.next_change()
            earlier = await self._earlier(request)
            if earlier is None:
                break
            sandbox = await self.read(earlier.sandbox_id)
            if sandbox and sandbox.operation and sandbox.operation.id == earlier.operation_id:
                await self._wait_or_help(sandbox, change)
            elif await self._earlier(request) == earlier:
                return earlier.result_ids
        return None

    async def _earlier(self, request: Request) -> idempotency.Earlier | None:
        async with self._backends.database.connection() as connection:
            return await idempotency.find(connection, request)

    async def _wait_or_help(self, sandbox: Sandbox, change: asyncio.Event) -> None:
        if not self.is_driving(sandbox.under_way.id):
            adoption = self.take_over(sandbox, self._backends.settings.patience_seconds)
            if await asyncio.shield(self._backends.tasks.spawn(adoption)):
                return
        await self._backends.presence.wait(change)

    async def launch(self, operation_id: str, begin: Callable[[], Awaitable[S]]) -> S:
        """Drives the operation that `begin` records, if any, even if the caller goes away."""

        async def work() -> S:
            with self._driving_of(operation_id):
                sandbox = await begin()
                if sandbox is None:
                    return sandbox
                return await self._drive(sandbox, self._backends.settings.patience_seconds)

        return await self._backends.tasks.finish(work())

    async def take_over(self, sandbox: Sandbox, patience: float) -> bool:
        """Ends an operation that no one drives. False if someone does."""
        operation = sandbox.operation
        if operation is None or self.is_driving(operation.id):
            return False
        with self._driving_of(operation.id):
            async with self._backends.database.connection() as connection:
                adopted = await sandboxes.adopt(connection, sandbox, self._backends.presence.number)
            if adopted is None:
                return False
            fields = {"sandbox_id": sandbox.id, "action": operation.action}
            log.info("taking over an operation", extra=fields)
            try:
                await self._drive(adopted, patience, orphaned=True)
            except CaissonError as error:
                now = await self.read(sandbox.id)
                if now and now.operation and now.turn == adopted.turn:
                    raise
                log.info("operation undone", extra={**fields, "error": error.message})
            return True

    @contextmanager
    def _driving_of(self, operation_id: str) -> Iterator[None]:
        self._driving.add(operation_id)
        try:
            yield
        finally:
            self._driving.discard(operation_id)
            self._last_end = time.monotonic()

    async def _drive(self, sandbox: Sandbox, patience: float, orphaned: bool = False) -> Sandbox:
        action = sandbox.under_way.action
        with Step("claim" if action == Action.CREATE and sandbox.from_pool else action, sandbox.id):
            return await self._carry_out(sandbox, patience, orphaned)

    async def _carry_out(self, sandbox: Sandbox, patience: float, orphaned: bool) -> Sandbox:
        run = Run(self._backends, sandbox)
        steps = STEPS[run.move.work]
        failure = _interrupted()
        try:
            if not (orphaned and steps.needs_caller):
                try:
                    return await self._persist(run, patience, steps.forward, lambda ended: ended)
                except CaissonError as error:
                    if is_outage(error) and not steps.needs_caller:
                        raise
                    failure = error
                if ended := await self._reread(run):
                    return ended
            patience = 0 if is_outage(failure) and not orphaned else patience
            failure = await self._persist(
                run, patience, lambda run: steps.undo(run, failure), lambda _: failure
            )
        except RacedError:
            pass  # Another scheduler has taken over.
        raise failure

    async def _persist(
        self,
        run: Run,
        patience: float,
        step: Callable[[Run], Awaitable[T]],
        if_ended: Callable[[Sandbox], T],
    ) -> T:
        """Repeats a step through an outage, for as long as `patience`."""
        give_up_at: float | None = None
        while True:
            try:
                # A write that met the outage may have been committed all the same.
                if give_up_at and (ended := await self._reread(run)):
                    return if_ended(ended)
                return await step(run)
            except CaissonError as error:
                give_up_at = give_up_at or time.monotonic() + patience
                if not is_outage(error) or time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _reread(self, run: Run) -> Sandbox | None:
        """Brings a run up to date. Returns the sandbox if the run has already ended it."""
        sandbox = await self.read(run.sandbox.id)
        if sandbox is None or sandbox.turn != run.sandbox.turn:
            raise RacedError
        if sandbox.operation is None:
            return sandbox
        run.sandbox = sandbox
        return None
