"""What is particular to the calls that take arguments. Each is a `transitions.Detail`."""

from dataclasses import replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_proto.api.v1.sandbox_pb2 import (
    DeleteSandboxRequest,
    ForkSandboxRequest,
    RollbackSandboxRequest,
    UpdateSandboxRequest,
)
from caisson_proto.api.v1.snapshot_pb2 import CreateSnapshotRequest
from caisson_scheduler.db import accounts, snapshots, starts, templates, workers
from caisson_scheduler.db.timers import bounds
from caisson_scheduler.model import lifetimes, mounts
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.records import Operation, Sandbox, now
from caisson_scheduler.model.states import State
from caisson_scheduler.model.timers import retimed


async def update(
    asked: UpdateSandboxRequest, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    policy = asked.policy.SerializeToString().hex() if asked.HasField("policy") else None
    operation = replace(operation, ingress=sandbox.ingress.changed_by(asked.ingress))
    timers, deadline = retimed(sandbox.timers, sandbox.deadline, sandbox.state, asked, now())
    limits = await bounds(connection, sandbox.scope)
    if (lifetime := lifetimes.in_update(sandbox, asked, limits, now())) is not None:
        timers = timers._replace(lifetime_seconds=lifetime)
        operation = replace(operation, lifetime_start=now())
    return replace(operation, policy=policy, timers=timers, deadline=deadline)


async def snapshot(
    asked: CreateSnapshotRequest, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    if asked.disks_only and sandbox.state is State.SUSPENDED:
        raise CaissonError(
            Reason.WRONG_STATE,
            "A suspended sandbox's snapshot holds all that was stored. Resume it first.",
        )
    if name := asked.name:
        if not asked.move_name:
            await snapshots.check_name_free(connection, sandbox.scope, name)
        built = await templates.find(connection, name, sandbox.scope, sandbox.scope)
        if built or any(worker.offers(name) for worker in await workers.load(connection)):
            raise CaissonError(
                Reason.ALREADY_EXISTS, f"{name!r} is the name of a template. Choose another name."
            )
    # Its size is known only once it is stored. If it does not fit then, it is thrown away.
    await accounts.check_storage(connection, sandbox.scope, 1)
    return replace(
        operation,
        snapshot_id=new_id(),
        snapshot_name=name,
        moves_name=asked.move_name,
        temporary=asked.temporary,
        disks_only=asked.disks_only,
    )


async def fork(
    asked: ForkSandboxRequest, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    fork_ids = tuple(new_id() for _ in range(asked.count or 1))
    limits = await bounds(connection, sandbox.scope)
    timers = lifetimes.at_birth(sandbox.timers, asked.timers, limits)
    operation = replace(operation, ingress=sandbox.ingress.for_fork(asked.ingress))
    return replace(operation, fork_ids=fork_ids, timers=timers)


async def rollback(
    asked: RollbackSandboxRequest,
    scope: str,
    connection: Connection,
    sandbox: Sandbox,
    operation: Operation,
) -> Operation:
    if name := asked.snapshot.strip() or sandbox.last_snapshot_id:
        found = await snapshots.require(connection, name, scope, [sandbox.scope])
        if found.size != sandbox.size:
            raise CaissonError(
                Reason.INVALID_ARGUMENT,
                f"Snapshot {name!r} has {found.size}, but the sandbox has {sandbox.size}. "
                "Create a new sandbox from the snapshot instead.",
            )
        operation = replace(operation, snapshot_id=found.id)
        target = starts.Start(found.image_id, found.mounts, found.placeholders)
    else:
        target = await _start_of(connection, sandbox)
    cold = asked.cold or target.cold
    return replace(
        operation,
        cold=cold,
        image_id=target.image_id,
        placeholders=target.placeholders,
        extra_mounts=mounts.kept_in_rollback(target.mounts, sandbox.mounts, cold),
    )


async def _start_of(connection: Connection, sandbox: Sandbox) -> starts.Start:
    """A lost sandbox's rollback is a recovery, so it gives up as little as it can."""
    find = starts.latest if sandbox.state is State.LOST else starts.first
    if start := await find(connection, sandbox):
        return start
    raise CaissonError(
        Reason.NOT_FOUND,
        f"Sandbox {sandbox.id} has no snapshot to go back to. Name one, or take one first.",
    )


async def save(
    volume_id: str, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    paths = (m.path for m in mounts.written(sandbox.mounts) if m.volume_id == volume_id)
    return replace(operation, revisions=dict.fromkeys(paths, ""))


async def delete(
    asked: DeleteSandboxRequest, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    return replace(operation, discards_volume_changes=asked.discard_volume_changes)


async def suspend_for_stop(
    connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    meant_to_run = sandbox.state is State.RUNNING or sandbox.state_reason == WAITS_FOR_DISK
    return replace(operation, wake_after_start=meant_to_run)
