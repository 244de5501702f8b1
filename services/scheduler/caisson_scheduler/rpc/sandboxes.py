"""SandboxService."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import idempotency, leases, sandboxes, waiters
from caisson_scheduler.db.replicas import ReplicaSession
from caisson_scheduler.db.sandboxes import SandboxFilter
from caisson_scheduler.engine.lifecycle import Lifecycle, OperationResult
from caisson_scheduler.engine.operation import Operation
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.records import public_state
from caisson_scheduler.model.states import State
from caisson_scheduler.model.timestamps import timestamp
from caisson_scheduler.operations.create import Creator
from caisson_scheduler.operations.delete import Delete
from caisson_scheduler.operations.fork import Fork
from caisson_scheduler.operations.pause import Pause
from caisson_scheduler.operations.resize import Resize
from caisson_scheduler.operations.resume import ColdResume, Resume
from caisson_scheduler.operations.rollback import Rollback
from caisson_scheduler.operations.suspend import Suspend
from caisson_scheduler.operations.update import Update
from caisson_scheduler.placement.queue import wait_of
from caisson_scheduler.rpc.event_stream import read_events

_MOST_LISTED = 10_000
_Mutation = (
    pb.UpdateSandboxRequest
    | pb.DeleteSandboxRequest
    | pb.PauseSandboxRequest
    | pb.SuspendSandboxRequest
    | pb.ResumeSandboxRequest
    | pb.RollbackSandboxRequest
    | pb.ResizeSandboxRequest
    | pb.ForkSandboxRequest
)


def _label_filters(texts: Sequence[str]) -> list[str]:
    for text in texts:
        if "=" not in text[1:] or "\0" in text:
            raise CaissonError(
                Reason.INVALID_ARGUMENT, f"Write the label {text[:100]!r} as key=value."
            )
    return list(texts)


@dataclass
class SandboxServicer:
    runner: OperationRunner
    creator: Creator
    lifecycle: Lifecycle
    database: Database
    session: ReplicaSession
    vmm: VmmClient

    async def _perform(self, asked: _Mutation, draft: Operation) -> OperationResult:
        scope = current_caller().scope
        key = idempotency.identify(scope, asked.idempotency_key, asked)
        return await self.lifecycle.perform(asked.sandbox_id, draft, scope, key, wait_of(asked))

    async def CreateSandbox(self, request: pb.CreateSandboxRequest) -> pb.CreateSandboxResponse:
        sandbox = await self.creator.create(request, current_caller().scope)
        return pb.CreateSandboxResponse(sandbox=sandbox.to_proto())

    async def GetSandbox(self, request: pb.GetSandboxRequest) -> pb.GetSandboxResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        return pb.GetSandboxResponse(sandbox=sandbox.to_proto())

    async def ListSandboxes(self, request: pb.ListSandboxesRequest) -> pb.ListSandboxesResponse:
        page = Page.asked(request.page_size, request.page_token, request.oldest_first)
        states = [
            state
            for state in State
            if (public_state(state) in request.states if request.states else state != State.DELETED)
        ]
        since = request.created_since.ToDatetime(UTC)
        labels = _label_filters(request.labels)
        only = SandboxFilter(states, labels, request.template, since, request.preempted_as_running)
        found = await self.database.query(sandboxes.page, current_caller().scope, only, page)
        shown, token = page.cut([(each.position, each.to_proto()) for each in found])
        return pb.ListSandboxesResponse(sandboxes=shown, next_page_token=token)

    async def UpdateSandbox(self, request: pb.UpdateSandboxRequest) -> pb.UpdateSandboxResponse:
        outcome = await self._perform(request, Update(asked=request))
        return pb.UpdateSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def RenewLease(self, request: pb.RenewLeaseRequest) -> pb.RenewLeaseResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        if sandbox.state is State.DELETED:
            why = f": {sandbox.state_reason}" * bool(sandbox.state_reason)
            raise CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox.id} was deleted{why}.")
        await self.database.query(leases.renew, sandbox.id, request.seconds)
        return pb.RenewLeaseResponse()

    async def DeleteSandbox(self, request: pb.DeleteSandboxRequest) -> pb.DeleteSandboxResponse:
        delete = Delete(discards_volume_changes=request.discard_volume_changes)
        outcome = await self._perform(request, delete)
        return pb.DeleteSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def PauseSandbox(self, request: pb.PauseSandboxRequest) -> pb.PauseSandboxResponse:
        outcome = await self._perform(request, Pause())
        return pb.PauseSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def SuspendSandbox(self, request: pb.SuspendSandboxRequest) -> pb.SuspendSandboxResponse:
        outcome = await self._perform(request, Suspend(disks_only=request.disks_only))
        return pb.SuspendSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def ResumeSandbox(self, request: pb.ResumeSandboxRequest) -> pb.ResumeSandboxResponse:
        outcome = await self._perform(request, ColdResume() if request.cold else Resume())
        return pb.ResumeSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def RollbackSandbox(
        self, request: pb.RollbackSandboxRequest
    ) -> pb.RollbackSandboxResponse:
        draft = Rollback(snapshot=request.snapshot, scope=current_caller().scope, cold=request.cold)
        outcome = await self._perform(request, draft)
        return pb.RollbackSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def ResizeSandbox(self, request: pb.ResizeSandboxRequest) -> pb.ResizeSandboxResponse:
        outcome = await self._perform(request, Resize(asked=request.shape, cold=request.cold))
        return pb.ResizeSandboxResponse(sandbox=outcome.sandbox.to_proto())

    async def ForkSandbox(self, request: pb.ForkSandboxRequest) -> pb.ForkSandboxResponse:
        outcome = await self._perform(request, Fork(asked=request))
        forks = await self.database.query(sandboxes.get_many, outcome.result_ids)
        return pb.ForkSandboxResponse(sandboxes=[fork.to_proto() for fork in forks])

    async def GetSandboxMetrics(
        self, request: pb.GetSandboxMetricsRequest
    ) -> pb.GetSandboxMetricsResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        samples = await self.vmm.usage(sandbox) if sandbox.worker_id else []
        return pb.GetSandboxMetricsResponse(samples=samples)

    async def ListQueue(self, request: pb.ListQueueRequest) -> pb.ListQueueResponse:
        scope, key = current_caller().scope, request.call_key
        digest = idempotency.digest(scope, key) if key else None
        found = await self.database.query(
            waiters.listed, scope, digest, request.sandbox_id, _MOST_LISTED
        )
        return pb.ListQueueResponse(
            calls=[
                pb.WaitingCall(
                    verb=each.verb,
                    scope=each.scope,
                    sandbox_id=each.sandbox_id,
                    count=each.demand.count,
                    shape=each.demand.request.shape.to_proto(),
                    waits_for=each.cause,
                    ahead=each.ahead,
                    join_time=timestamp(each.join_time),
                )
                for each in found
            ]
        )

    async def WatchEvents(
        self, request: pb.WatchEventsRequest
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        scope = current_caller().scope
        if request.sandbox_id:
            await self.runner.visible(request.sandbox_id, scope)
        after = request.after if request.HasField("after") else None
        database, session = self.database, self.session
        events = read_events(database, session, scope, request.sandbox_id, after, request.follow)
        async with aclosing(events):
            async for event in events:
                yield pb.WatchEventsResponse(event=event)
