"""Resume: unpauses a paused sandbox, or restores a suspended one from the store."""

from dataclasses import dataclass, replace

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_scheduler.engine.operation import Argument, OperationContext
from caisson_scheduler.model.placement import PlacementRequest
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.operations.restore import Restore
from caisson_scheduler.placement import reservation


@dataclass(kw_only=True)
class Resume(Restore):
    verb = Verb.RESUME
    # Its timeout, if it has one, is at least this.
    least_timeout: int = 0
    healthy_only: Argument[bool] = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        paused = context.sandbox.state is State.PAUSED
        return [] if paused else await super().prepare(context, connection)

    async def _placement_request(
        self, connection: Connection, sandbox: Sandbox
    ) -> PlacementRequest:
        request = await reservation.request_to_restore(connection, sandbox, self.object_id)
        return replace(request, healthy_only=self.healthy_only)

    async def run(self, context: OperationContext) -> Sandbox:
        if context.sandbox.state is State.PAUSED:
            await failpoint("scheduler.unpause.begun")
            await context.backends.vmm.unpause(context.sandbox)
            await failpoint("scheduler.unpause.unpaused")
            return await context.succeed(context.sandbox)
        await failpoint("scheduler.restore.begun")
        async with self._starting(context) as sandbox:
            await context.backends.vmm.start(sandbox, self.object_id)
        return await context.succeed(sandbox, least_timeout=self.least_timeout)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        paused = context.sandbox.state is State.PAUSED
        return await (context.fail(error) if paused else super().undo(context, error))
