"""Changing a sandbox's policy, timers or ingress."""

from dataclasses import replace

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import RESIDENT
from caisson_scheduler.operations.retry import despite_refusal
from caisson_scheduler.operations.steps.run import Run


async def update(run: Run) -> Sandbox:
    operation = run.operation
    await failpoint("scheduler.update.begun")
    outcome = replace(run.sandbox, timers=operation.timers or run.sandbox.timers)
    outcome = replace(outcome, deadline=operation.deadline)
    outcome = replace(outcome, lifetime_start=operation.lifetime_start or outcome.lifetime_start)
    outcome = replace(outcome, ingress=operation.ingress or outcome.ingress)
    if operation.policy is not None:
        outcome = replace(outcome, policy=Policy.FromString(bytes.fromhex(operation.policy)))
        outcome = await run.backends.grants.issue(outcome)
        await failpoint("scheduler.update.granted")
        if outcome.state in RESIDENT:
            await run.backends.machines.bind(outcome)
        await failpoint("scheduler.update.bound")
    return await run.succeed(outcome)


async def undo_update(run: Run, error: CaissonError) -> CaissonError:
    with despite_refusal("grant"):
        await run.backends.grants.issue(run.sandbox)
    if run.sandbox.state in RESIDENT:
        with despite_refusal("bind"):
            await run.backends.machines.bind(run.sandbox)
    return await run.fail(error)
