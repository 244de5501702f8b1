"""Begins operations on sandboxes that exist: judges a call, reserves what it needs, records it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from caisson_lib.database import Connection
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.db import RacedError, idempotency, objects, sandboxes, volumes
from caisson_scheduler.db.idempotency import Request
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.placement import Placement
from caisson_scheduler.model.records import Operation, Sandbox
from caisson_scheduler.model.states import Action, Move, State, Work, decide, needs_room
from caisson_scheduler.operations import attachments, reservation
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.failover import Failover
from caisson_scheduler.operations.retry import once_a_worker_is_online
from caisson_scheduler.operations.runner import Operations

# Fills in what is particular to a call, in the transaction that records it. It may refuse.
Detail = Callable[[Connection, Sandbox, Operation], Awaitable[Operation]]


@dataclass(frozen=True)
class Call:
    action: Action
    # The caller's. Sandboxes outside it look absent.
    scope: str = ""
    request: Request | None = None
    reason: str = ""
    min_idle_seconds: int = 0
    detail: Detail | None = None
    disks_only: bool = False
    least_timeout: int = 0
    # See `Need`.
    healthy_only: bool = False


@dataclass(frozen=True)
class Outcome:
    sandbox: Sandbox
    # The snapshot or the forks that were made.
    result_ids: list[str]


class Transitions:
    def __init__(self, backends: Backends, operations: Operations) -> None:
        self._backends = backends
        self._operations = operations

    async def perform(self, sandbox_id: str, call: Call) -> Outcome:
        """Waits for the sandbox's turn, and makes the move."""

        async def attempt() -> Outcome:
            while True:
                sandbox = await self._operations.settled(sandbox_id, call.scope)
                if (earlier := await self._operations.replay(call.request)) is not None:
                    return Outcome(await self._operations.visible(sandbox_id, call.scope), earlier)
                try:
                    return await self._move(sandbox, call)
                except RacedError:
                    continue

        return await once_a_worker_is_online(self._backends.settings.patience_seconds, attempt)

    async def perform_if_untouched(self, sandbox_id: str, turn: int, call: Call) -> None:
        """Makes a move that was decided on at `turn`, unless something has happened since."""
        sandbox = await self._operations.read(sandbox_id)
        if sandbox and sandbox.turn == turn and sandbox.operation is None:
            try:
                await self._move(sandbox, call)
            except RacedError:
                return

    async def _move(self, sandbox: Sandbox, call: Call) -> Outcome:
        move = decide(sandbox.id, sandbox.state, call.action, sandbox.state_reason)
        if call.action is Action.PAUSE and sandbox.state_reason == WAITS_FOR_DISK:
            async with self._backends.database.connection() as connection:
                await sandboxes.stay_paused(connection, sandbox)
            sandbox = replace(sandbox, state_reason="")
        if move.work is Work.NOTHING:
            await self._note_only(sandbox, call)
            return Outcome(sandbox, [])
        failover = Failover(self._backends.fleet)
        while True:
            operation_id, result_ids = new_id(), list[str]()
            begin = partial(self._begin, sandbox, call, move, operation_id, result_ids, failover)
            with failover.attempt():
                return Outcome(await self._operations.launch(operation_id, begin), result_ids)
            # The failed attempt took a turn, and left the sandbox as it was.
            undone = await self._operations.read(sandbox.id)
            if not undone or (undone.turn, undone.state) != (sandbox.turn + 1, sandbox.state):
                raise RacedError
            sandbox = undone

    async def _note_only(self, sandbox: Sandbox, call: Call) -> None:
        if call.request or sandbox.wake_after_start:
            async with self._backends.database.transaction() as connection:
                await idempotency.note(connection, call.request, new_id(), sandbox.id, [])
                if not call.reason:
                    await sandboxes.stay_suspended(connection, sandbox.id, "")

    async def _begin(
        self,
        sandbox: Sandbox,
        call: Call,
        move: Move,
        operation_id: str,
        result_ids: list[str],
        failover: Failover,
    ) -> Sandbox:
        operation = _operation(sandbox, call, move, operation_id)
        owner = self._backends.presence.number
        placements: list[Placement] = []
        async with self._backends.database.transaction() as connection:
            if call.detail:
                operation = await call.detail(connection, sandbox, operation)
            result_ids += operation.fork_ids
            if move.work is Work.SNAPSHOT:
                result_ids.append(operation.snapshot_id)
            await idempotency.note(connection, call.request, operation.id, sandbox.id, result_ids)
            sandbox = replace(
                sandbox, operation=operation, in_vault=sandbox.in_vault or bool(operation.policy)
            )
            # Volumes before the fleet and the fleet before sandboxes, as in a create.
            inherited = await attachments.of_forks(connection, sandbox)
            if count := len(operation.fork_ids) or int(needs_room(sandbox.state, move)):
                need = await reservation.need_of(connection, sandbox)
                need = failover.need(replace(need, healthy_only=call.healthy_only), sandbox.scope)
                placements = await reservation.reserve(
                    connection, self._backends.fleet, need, count
                )
            if needs_room(sandbox.state, move):
                sandbox = reservation.placed(sandbox, placements[0].worker)
            begun = await sandboxes.begin(connection, sandbox, owner)
            if operation.image_id:
                await objects.hold(connection, sandbox.id, operation.image_id)
            for fork_id, placement in zip(operation.fork_ids, placements, strict=False):
                fork = replace(_fork(sandbox, fork_id), mounts=inherited)
                await sandboxes.insert(connection, fork, placement.worker.id, owner)
                await volumes.attach(connection, fork_id, inherited)
        await reservation.clear(self._backends.machines, placements)
        return begun


def _operation(sandbox: Sandbox, call: Call, move: Move, operation_id: str) -> Operation:
    operation = Operation(operation_id, call.action, call.reason, call.min_idle_seconds)
    operation = replace(operation, disks_only=call.disks_only, least_timeout=call.least_timeout)
    if move.work is Work.RESTORE:
        # No two VMs of a sandbox share an epoch, even if one of them failed to start.
        return replace(
            operation,
            epoch=sandbox.turn + 1,
            previous_worker_id=sandbox.worker_id,
            image_id=(sandbox.image_id or "") if sandbox.state is State.SUSPENDED else "",
        )
    if move.work in (Work.SNAPSHOT, Work.FORK) and sandbox.state is State.SUSPENDED:
        return replace(operation, image_id=sandbox.image_id or "", stored=True)
    return operation


def _fork(parent: Sandbox, fork_id: str) -> Sandbox:
    """It asks the vault for what its parent has, and is judged by today's ceilings."""
    return replace(
        parent,
        id=fork_id,
        parent_id=parent.id,
        timers=parent.under_way.timers or parent.timers,
        ingress=parent.under_way.ingress or Ingress(),
        grant=Grant(scope=parent.scope),
        operation=Operation(
            parent.under_way.id, Action.CREATE, placeholders=dict(parent.grant.placeholders)
        ),
    )
