"""The reconciler's own verbs. They record that a VM is gone, or pause or unpause one."""

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.engine.operation import Operation, OperationContext
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Verb


class MarkLost(Operation):
    verb = Verb.LOSE

    async def run(self, context: OperationContext) -> Sandbox:
        async with context.database.transaction() as connection:
            return await context.lose(connection, context.sandbox, self.reason)


class SyncPauseState(Operation):
    verb = Verb.ALIGN

    async def run(self, context: OperationContext) -> Sandbox:
        await context.vmm.align(context.sandbox)
        return await context.succeed(context.sandbox)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        return await context.fail(error, quiet=True)
