"""FleetService."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.caller import current_caller
from caisson_proto.scheduler.v1 import fleet_pb2 as pb
from caisson_scheduler.controllers.drain import set_draining
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.controllers.shutdown import quiesce
from caisson_scheduler.controllers.workers import Roster
from caisson_scheduler.db import leases, links, token_holders
from caisson_scheduler.model.drift import WAITS_FOR_DISK
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.states import Action, State
from caisson_scheduler.model.timers import LEAST_TIMEOUT_ON_WAKE
from caisson_scheduler.operations.begin import Call, Transitions
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.runner import Operations
from caisson_scheduler.rpc.builds import locate_upload


def _takes_commands(sandbox: Sandbox) -> bool:
    """Whether it runs, and will run on in the same VM. A snapshot only delays the guest."""
    operation = sandbox.operation
    return sandbox.state is State.RUNNING and (
        operation is None or operation.action in (Action.UPDATE, Action.SNAPSHOT, Action.FORK)
    )


def _check_wakes(sandbox: Sandbox) -> None:
    asleep = sandbox.state in (State.PAUSED, State.SUSPENDED) and not sandbox.wake_after_start
    if asleep and sandbox.timers.manual_wake:
        raise CaissonError(
            Reason.WRONG_STATE,
            f"Sandbox {sandbox.id} is {sandbox.state}, and is set not to wake by itself. "
            "Resume it first.",
        )


class FleetServicer:
    def __init__(
        self,
        backends: Backends,
        operations: Operations,
        moves: Transitions,
        reconciler: Reconciler,
        roster: Roster,
    ) -> None:
        self._backends = backends
        self._operations = operations
        self._moves = moves
        self._reconciler = reconciler
        self._roster = roster

    async def Heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        return await self._roster.hear(request)

    async def Leave(self, request: pb.LeaveRequest) -> pb.LeaveResponse:
        await self._roster.check_holder(request.worker_id)
        worker = await set_draining(self._backends, request.worker_id, "leave")
        return pb.LeaveResponse(sandboxes=worker.sandboxes)

    async def LocateSandbox(self, request: pb.LocateSandboxRequest) -> pb.LocateSandboxResponse:
        scope = current_caller().scope
        sandbox = await self._operations.settled(request.sandbox_id, scope, _takes_commands)
        if sandbox.state is not State.RUNNING:
            if sandbox.state_reason != WAITS_FOR_DISK:
                _check_wakes(sandbox)
            reason = "it was woken by a call"
            wake = Call(Action.RESUME, scope, reason=reason, least_timeout=LEAST_TIMEOUT_ON_WAKE)
            try:
                sandbox = (await self._moves.perform(sandbox.id, wake)).sandbox
            except CaissonError as error:
                # Its worker still takes the calls that free space, and refuses the others.
                if error.reason != Reason.DISK_FULL or sandbox.state is not State.PAUSED:
                    raise
        return pb.LocateSandboxResponse(address=sandbox.address, scope=sandbox.scope)

    async def LocateUpload(self, request: pb.LocateUploadRequest) -> pb.LocateUploadResponse:
        return await locate_upload(self._backends, request.template)

    async def ListSandboxIds(self, request: pb.ListSandboxIdsRequest) -> pb.ListSandboxIdsResponse:
        async with self._backends.database.connection() as connection:
            pairs = await token_holders.live(connection, request.limit)
        return pb.ListSandboxIdsResponse(
            sandbox_ids=[pair[0] for pair in pairs], key_ids=[pair[1] for pair in pairs]
        )

    async def NoteTokenHolder(
        self, request: pb.NoteTokenHolderRequest
    ) -> pb.NoteTokenHolderResponse:
        caller = current_caller()
        async with self._backends.database.connection() as connection:
            await token_holders.note(connection, request.sandbox_id, caller.scope, caller.key_id)
        return pb.NoteTokenHolderResponse()

    async def TickLeases(self, request: pb.TickLeasesRequest) -> pb.TickLeasesResponse:
        async with self._backends.database.connection() as connection:
            await leases.tick(connection)
        return pb.TickLeasesResponse()

    async def NoteLink(self, request: pb.NoteLinkRequest) -> pb.NoteLinkResponse:
        sandbox = await self._operations.visible(request.sandbox_id, current_caller().scope)
        async with self._backends.database.connection() as connection:
            await links.note(connection, sandbox.id, request.link)
        return pb.NoteLinkResponse()

    async def FindLinks(self, request: pb.FindLinksRequest) -> pb.FindLinksResponse:
        sandbox = await self._operations.visible(request.sandbox_id, current_caller().scope)
        page = Page.asked(request.page_size, request.page_token)
        async with self._backends.database.connection() as connection:
            if request.link_id:
                link = await links.get(connection, sandbox.id, request.link_id)
                return pb.FindLinksResponse(links=[link] if link else [])
            found = await links.page(connection, sandbox.id, page)
        shown, token = page.cut(found, [each.link for each in found])
        return pb.FindLinksResponse(links=shown, next_page_token=token)

    async def EndLink(self, request: pb.EndLinkRequest) -> pb.EndLinkResponse:
        sandbox = await self._operations.visible(request.sandbox_id, current_caller().scope)
        async with self._backends.database.connection() as connection:
            link = await links.revoke(connection, sandbox.id, request.link_id)
        if not link:
            raise CaissonError(
                Reason.NOT_FOUND,
                f"Sandbox {sandbox.id} has no such link. Give an id from `caisson link ls`, or "
                "the whole link.",
            )
        return pb.EndLinkResponse(link=link)

    async def Quiesce(self, request: pb.QuiesceRequest) -> pb.QuiesceResponse:
        work = quiesce(self._backends, self._moves, self._reconciler)
        return pb.QuiesceResponse(failures=await self._backends.tasks.finish(work))
