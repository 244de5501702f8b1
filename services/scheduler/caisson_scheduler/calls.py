"""What is particular to the calls that take arguments. Each is a `transitions.Detail`."""

from dataclasses import replace

from caisson_lib.database import Connection
from caisson_lib.errors import CaissonError, Reason
from caisson_proto.api.v1.sandbox_pb2 import RollbackSandboxRequest, UpdateSandboxRequest
from caisson_scheduler import mounts
from caisson_scheduler.lifecycle import State
from caisson_scheduler.names import new_id
from caisson_scheduler.records import Operation, Sandbox
from caisson_scheduler.store import snapshots, workers


async def update(
    asked: UpdateSandboxRequest, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    policy = asked.policy.SerializeToString().hex() if asked.HasField("policy") else None
    operation = replace(operation, ingress=sandbox.ingress.changed_by(asked.ingress))
    return replace(operation, policy=policy, timers=sandbox.timers.changed_by(asked.timers))


async def snapshot(
    name: str, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    mounts.check_allows(sandbox.id, sandbox.mounts, operation.action)
    if name:
        await snapshots.check_name_free(connection, sandbox.scope, name)
        if any(worker.offers(name) for worker in await workers.load(connection)):
            raise CaissonError(
                Reason.ALREADY_EXISTS, f"{name!r} is the name of a template. Choose another name."
            )
    return replace(operation, snapshot_id=new_id(), snapshot_name=name)


async def fork(
    count: int, connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    mounts.check_allows(sandbox.id, sandbox.mounts, operation.action)
    return replace(operation, fork_ids=tuple(new_id() for _ in range(count or 1)))


async def rollback(
    asked: RollbackSandboxRequest,
    scope: str,
    connection: Connection,
    sandbox: Sandbox,
    operation: Operation,
) -> Operation:
    operation = replace(operation, cold=asked.cold)
    name = asked.snapshot.strip() or sandbox.last_snapshot_id
    if not name and sandbox.state is State.LOST and sandbox.image_id:
        # Back to the image that it was last started from, which has its volumes as last saved.
        return operation
    mounts.check_allows(sandbox.id, sandbox.mounts, operation.action)
    if not name:
        raise CaissonError(
            Reason.NOT_FOUND,
            f"Sandbox {sandbox.id} has no snapshot to go back to. Name one, or take one first.",
        )
    target = await snapshots.require(connection, name, scope, [sandbox.scope])
    if target.size != sandbox.size:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Snapshot {name!r} has {target.size}, but the sandbox has {sandbox.size}. "
            "Create a new sandbox from the snapshot instead.",
        )
    return replace(
        operation,
        snapshot_id=target.id,
        image_id=target.image_id,
        placeholders=target.placeholders,
        extra_mounts=mounts.missing_from(target.mounts, sandbox.mounts),
    )


async def suspend_for_stop(
    connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    return replace(operation, wake_after_start=sandbox.state is State.RUNNING)
