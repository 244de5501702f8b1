"""Resize: grows a sandbox's disk as it runs, or boots its stored disks in another shape.

While it is under way the sandbox's row has the larger of both shapes, so that neither its end nor
its undoing needs any more of a quota.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.database import Connection
from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.db import objects, workers
from caisson_scheduler.engine.operation import Argument, OperationContext
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.placement import NoWorkerError, Placement
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.shape import Shape, requested_shape, require_boot
from caisson_scheduler.model.states import RESIDENT, State, Verb, disks_gone, lost
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.operations.restore import Restore, cannot_resize
from caisson_scheduler.placement import reservation
from caisson_scheduler.placement.failover import Failover

_NONE = Shape(0, 0, 0)


@dataclass(kw_only=True)
class Resize(Restore):
    verb = Verb.RESIZE
    asked: Argument[sandbox_pb2.Shape] = field(default_factory=sandbox_pb2.Shape)
    shape: Shape = _NONE
    # The quota's trigger reads this too.
    previous_shape: Shape = _NONE
    # The running VM's drive is larger, for good.
    grown: bool = False

    async def prepare(self, context: OperationContext, connection: Connection) -> list[str]:
        sandbox = context.sandbox
        if sandbox.state is State.LOST and not self.cold:
            raise lost(sandbox.id, sandbox.state_reason)
        self.previous_shape, self.reshapes = sandbox.shape, True
        self.shape = requested_shape(self.asked, sandbox.shape)
        require_boot(f"Sandbox {sandbox.id}", sandbox.shape, self.shape, self.cold)
        self.stored = sandbox.state is State.SUSPENDED
        return await super().prepare(context, connection)

    async def place(
        self, context: OperationContext, connection: Connection, failover: Failover
    ) -> list[Placement]:
        sandbox, placements = context.sandbox, []
        if not await self._stays(connection, sandbox):
            placements = await self._reserve(context, connection, failover)
        # One that has neither CPUs nor memory now gets none back if this fails.
        holds_both = sandbox.state in RESIDENT or sandbox.wake_after_start
        held = self.shape.covering(self.previous_shape) if holds_both else self.shape
        context.sandbox = replace(context.sandbox, shape=held)
        return placements

    async def _stays(self, connection: Connection, sandbox: Sandbox) -> bool:
        """Whether the room that it has on its worker is enough."""
        if sandbox.state is State.SUSPENDED:
            return False
        found = await workers.load(connection, [sandbox.worker_id or ""])
        if not found or found[0].lost:
            raise disks_gone(sandbox.id, worker_lost=True)
        if not (worker := found[0]).online:
            raise NoWorkerError
        if self.cold:
            no_more = self.shape.memory_mib <= sandbox.shape.memory_mib
            able = worker.report.resizes and worker.could_hold(self.shape)
            return sandbox.state in RESIDENT and no_more and able
        if not worker.report.resizes:
            raise cannot_resize(worker.id)
        if self.shape.disk_mib > (most := worker.report.capacity.disk_mib):
            raise CaissonError(
                Reason.IMPOSSIBLE_SIZE,
                f"Worker {worker.id} allows a disk of {most} MiB. Ask for less, or pass `--cold` "
                "to move the sandbox to a worker that allows more.",
            )
        return True

    async def _request(self, connection: Connection, sandbox: Sandbox) -> PlacementRequest:
        # A preempted sandbox is owed the room that it had, and no more.
        preempted = sandbox.preempted if self.shape.memory_mib <= sandbox.shape.memory_mib else None
        wanted = replace(sandbox, shape=self.shape, preempted=preempted)
        request = await super()._request(connection, wanted)
        replaces = sandbox.shape if sandbox.state in RESIDENT else None
        return replace(request, holds_disks=bool(sandbox.worker_id), replaces=replaces)

    async def run(self, context: OperationContext) -> Sandbox:
        await failpoint("scheduler.resize.begun")
        if self._is_live(context.sandbox):
            return await self._grow(context)
        if not self.stored:
            await self._store(context)
        async with self._starting(context) as sandbox:
            outcome = replace(sandbox, shape=self.shape, object_id=self.object_id)
            await context.vmm.start(outcome, self.object_id, cold=self.cold)
        before = await self._on_previous_worker(context)
        outcome = await self._succeed(context, outcome, detail=self._detail)
        if self.previous_worker_id not in (None, outcome.worker_id):
            # Only now, since an undoing would need it. The reconciler gets one that this misses.
            with suppress(CaissonError):
                await context.vmm.destroy(before)
        return outcome

    def _is_live(self, sandbox: Sandbox) -> bool:
        return sandbox.state in RESIDENT and not self.cold

    @property
    def _detail(self) -> str:
        booted = "; it was booted from its disk" if self.cold else ""
        return f"from {self.previous_shape} to {self.shape}{booted}"

    async def _grow(self, context: OperationContext) -> Sandbox:
        problem = await context.vmm.grow_disk(context.sandbox, self.shape.disk_mib)
        await failpoint("scheduler.resize.grown")
        if not problem:
            return await context.succeed(replace(context.sandbox, shape=self.shape), self._detail)
        self.grown = True
        async with context.advance():
            pass
        raise CaissonError(
            Reason.GUEST_FAULT,
            f"Sandbox {context.sandbox.id} has a drive of {self.shape.disk_mib} MiB, but its file "
            f"system may not fill that. Repeat the resize. The cause: {problem}",
        )

    async def _store(self, context: OperationContext) -> None:
        """The old VM stays, paused, until the new one runs."""
        # A new id at each attempt: the VM may have run on since an earlier one stored something.
        self.object_id = new_id()
        await context.name_objects([self.object_id])
        before = await self._on_previous_worker(context)
        try:
            done = await context.vmm.snapshot(
                before, self.object_id, leave_paused=True, disks_only=True
            )
        except CaissonError as error:
            if error.reason == Reason.NOT_RESIDENT and before.state is State.LOST:
                raise disks_gone(before.id, worker_lost=not before.address) from None
            raise
        await failpoint("scheduler.resize.stored")
        self.stored = True
        async with context.advance() as connection:
            await objects.describe(connection, self.object_id, done.stored_bytes, before.mounts)

    async def undo(self, context: OperationContext, error: CaissonError) -> CaissonError:
        before, shape = await self._on_previous_worker(context), self.previous_shape
        if await self._may_have_grown(context, before, error):
            # A disk grows to the size on record whenever it starts, but never shrinks by itself.
            shape = shape._replace(disk_mib=shape.covering(self.shape).disk_mib)
        context.sandbox = replace(before, shape=shape)
        for worker in await context.database.query(workers.load, [self.previous_worker_id or ""]):
            context.sandbox = reservation.placed(context.sandbox, worker)
        return await (
            context.fail(error) if self._is_live(before) else super().undo(context, error)
        )

    async def _may_have_grown(
        self, context: OperationContext, before: Sandbox, error: CaissonError
    ) -> bool:
        if self._is_live(before):
            return self.grown or error.reason in (Reason.SANDBOX_LOST, Reason.NOT_RESIDENT)
        if not self.stored or before.worker_id != self.previous_worker_id:
            return False
        # The new VM may have taken the old one's place, and ended since.
        successor = replace(before, epoch=self.epoch)
        return not before.address or bool(await context.vmm.status(successor))
