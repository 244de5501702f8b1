"""Update: changes a sandbox's policy, timers or ingress."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.sandbox_pb2 import UpdateSandboxRequest
from caisson_scheduler.clients.retry import ignoring_refusal
from caisson_scheduler.db import recordings, workers
from caisson_scheduler.db.timers import bounds
from caisson_scheduler.engine.operation import Argument, Operation, OperationContext
from caisson_scheduler.model import lifetimes
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import RESIDENT, Verb
from caisson_scheduler.model.timers import Timers, retimed


@dataclass(kw_only=True)
class Update(Operation):
    verb = Verb.UPDATE
    asked: Argument[UpdateSandboxRequest] = field(default_factory=UpdateSandboxRequest)
    # A serialised `Policy`, in hex.
    policy: str | None = None
    timers: Timers | None = None
    deadline: datetime | None = None
    lifetime_start: datetime | None = None
    ingress: Ingress | None = None
    checkpoint_seconds: int | None = None

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        asked, sandbox, now = self.asked, context.sandbox, datetime.now(UTC)
        self.policy = asked.policy.SerializeToString().hex() if asked.HasField("policy") else None
        context.sandbox = replace(sandbox, in_vault=sandbox.in_vault or bool(self.policy))
        use = recordings.Use.of(sandbox.scope, asked.policy)
        if use != recordings.Use.of(sandbox.scope, sandbox.policy):
            await recordings.prepare(connection, use)
        if (use.record or use.replay) and sandbox.state in RESIDENT:
            its = await workers.load(connection, [sandbox.worker_id or ""])
            if not all(worker.has_recordings for worker in its):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Worker {sandbox.worker_id} is of an earlier release, which has no "
                    "recordings. Upgrade it, or suspend the sandbox first.",
                )
        self.ingress = sandbox.ingress.changed_by(asked.ingress)
        self.timers, self.deadline = retimed(
            sandbox.timers, sandbox.deadline, sandbox.timed_as, asked, now
        )
        if asked.timers.HasField("checkpoint_seconds"):
            self.checkpoint_seconds = asked.timers.checkpoint_seconds
        limits = await bounds(connection, sandbox.scope)
        if (lifetime := lifetimes.in_update(sandbox, asked, limits, now)) is not None:
            self.timers, self.lifetime_start = self.timers._replace(lifetime_seconds=lifetime), now
        return []

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.update.begun")
        outcome = replace(
            context.sandbox,
            timers=self.timers or context.sandbox.timers,
            deadline=self.deadline,
            lifetime_start=self.lifetime_start or context.sandbox.lifetime_start,
            ingress=self.ingress or context.sandbox.ingress,
        )
        if self.checkpoint_seconds is not None:
            outcome = replace(outcome, checkpoint_seconds=self.checkpoint_seconds)
        if self.policy is not None:
            outcome = replace(outcome, policy=Policy.FromString(bytes.fromhex(self.policy)))
            outcome = await context.vault.issue_grant(outcome)
            await failpoint("scheduler.update.granted")
            if outcome.state in RESIDENT:
                await context.vmm.bind(outcome)
            await failpoint("scheduler.update.bound")
        return await context.succeed(outcome)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        with ignoring_refusal("grant"):
            await context.vault.issue_grant(context.sandbox)
        if context.sandbox.state in RESIDENT:
            with ignoring_refusal("bind"):
                await context.vmm.bind(context.sandbox)
        return await context.fail(error)
