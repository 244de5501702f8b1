"""The reconciler's own verbs. Lose records that a VM is gone; align pauses or unpauses one."""

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.engine.operation import Operation, OperationContext
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb


class Lose(Operation):
    verb = Verb.LOSE

    async def run(self, context: OperationContext) -> Sandbox:
        return await context.succeed(context.sandbox)


class Align(Operation):
    verb = Verb.ALIGN

    async def run(self, context: OperationContext) -> Sandbox:
        await context.backends.vmm.align(context.sandbox)
        return await context.succeed(context.sandbox)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        return await context.fail(error, quiet=True)
