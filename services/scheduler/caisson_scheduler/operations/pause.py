"""Pause: stops a sandbox's CPUs. Its VM stays on its worker."""

from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_scheduler.engine.operation import Operation, OperationContext
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb


@dataclass(kw_only=True)
class IdleOperation(Operation):
    # For an idle timer: give up, with no event, if the sandbox was used more lately than this.
    min_idle_seconds: int = 0

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        in_use = self.min_idle_seconds > 0 and error.reason == Reason.WRONG_STATE
        return await context.fail(error, quiet=in_use)


class Pause(IdleOperation):
    verb = Verb.PAUSE

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.pause.begun")
        await context.vmm.pause(context.sandbox, self.min_idle_seconds)
        await failpoint("scheduler.pause.paused")
        return await context.succeed(context.sandbox)
