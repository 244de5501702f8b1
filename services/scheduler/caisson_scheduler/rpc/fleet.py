"""FleetService."""

from dataclasses import dataclass
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.rpc.caller import current_caller
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.scheduler.v1 import fleet_pb2 as pb
from caisson_scheduler.controllers.reconciler import Reconciler
from caisson_scheduler.controllers.shutdown import quiesce
from caisson_scheduler.controllers.workers import WorkerRegistry
from caisson_scheduler.db import builds, leases, links, object_keys, token_holders
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.engine.runner import OperationRunner
from caisson_scheduler.keys.issuer import KeyIssuer
from caisson_scheduler.model import waking
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.states import State
from caisson_scheduler.model.template_names import BUILT
from caisson_scheduler.model.timers import LEAST_TIMEOUT_ON_WAKE
from caisson_scheduler.operations.catalog import Catalog
from caisson_scheduler.operations.recover import Recover
from caisson_scheduler.operations.resume import Resume
from caisson_scheduler.placement.queue import wait_of
from caisson_scheduler.rpc.builds import locate_upload


@dataclass
class FleetServicer:
    runner: OperationRunner
    lifecycle: Lifecycle
    reconciler: Reconciler
    registry: WorkerRegistry
    catalog: Catalog
    key_issuer: KeyIssuer
    settings: SchedulerSettings
    database: Database
    tasks: Tasks

    async def Heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        return await self.registry.heartbeat(request)

    async def Leave(self, request: pb.LeaveRequest) -> pb.LeaveResponse:
        await self.registry.check_certificate(request.worker_id)
        worker = await self.registry.set_draining(request.worker_id, "leave")
        return pb.LeaveResponse(sandboxes=worker.sandboxes)

    async def LocateSandbox(self, request: pb.LocateSandboxRequest) -> pb.LocateSandboxResponse:
        scope = current_caller().scope
        sandbox = await self.runner.settled(request.sandbox_id, scope, waking.takes_commands)
        # To its owner a preempted sandbox is running, so its calls are not refused for room.
        wait = self.settings.max_wait_seconds if sandbox.preempted else wait_of(request)
        perform = partial(self.lifecycle.perform, sandbox.id, scope=scope, wait_seconds=wait)
        if sandbox.recovering:  # One that is wanted does not wait for the reconciler.
            sandbox = (await perform(Recover())).sandbox
        if sandbox.state is not State.RUNNING:
            waking.check_wakes(sandbox)
            wake = Resume(reason="it was woken by a call", least_timeout=LEAST_TIMEOUT_ON_WAKE)
            try:
                sandbox = (await perform(wake)).sandbox
            except CaissonError as error:
                # Its worker still takes the calls that free space, and refuses the others.
                if error.reason != Reason.DISK_FULL or sandbox.state is not State.PAUSED:
                    raise
        return pb.LocateSandboxResponse(address=sandbox.address, scope=sandbox.scope)

    async def LocateUpload(self, request: pb.LocateUploadRequest) -> pb.LocateUploadResponse:
        return await locate_upload(self.database, self.catalog, request.template)

    async def ResolveTemplate(
        self, request: pb.ResolveTemplateRequest
    ) -> pb.ResolveTemplateResponse:
        scope = await self.database.query(builds.scope_of_running, request.object_id)
        key, _ = await self.catalog.resolve(request.template, scope)
        await self.database.query(
            object_keys.note_source, request.object_id, key.removeprefix(BUILT)
        )
        return pb.ResolveTemplateResponse(template=key)

    async def GetStoreKey(self, request: pb.GetStoreKeyRequest) -> pb.GetStoreKeyResponse:
        key = await self.key_issuer.issue(request)
        return pb.GetStoreKeyResponse(key_id=key.id, secret=key.secret)

    async def MayBePlain(self, request: pb.MayBePlainRequest) -> pb.MayBePlainResponse:
        plain = await self.database.query(object_keys.is_plain, request.object_id)
        return pb.MayBePlainResponse(plain=plain)

    async def ListSandboxIds(self, request: pb.ListSandboxIdsRequest) -> pb.ListSandboxIdsResponse:
        pairs = await self.database.query(token_holders.live, request.limit)
        return pb.ListSandboxIdsResponse(
            sandbox_ids=[pair[0] for pair in pairs], key_ids=[pair[1] for pair in pairs]
        )

    async def NoteTokenHolder(
        self, request: pb.NoteTokenHolderRequest
    ) -> pb.NoteTokenHolderResponse:
        caller = current_caller()
        await self.database.query(
            token_holders.note, request.sandbox_id, caller.scope, caller.key_id
        )
        return pb.NoteTokenHolderResponse()

    async def TickLeases(self, request: pb.TickLeasesRequest) -> pb.TickLeasesResponse:
        await self.database.query(leases.tick)
        return pb.TickLeasesResponse()

    async def NoteLink(self, request: pb.NoteLinkRequest) -> pb.NoteLinkResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        await self.database.query(links.note, sandbox.id, request.link)
        return pb.NoteLinkResponse()

    async def FindLinks(self, request: pb.FindLinksRequest) -> pb.FindLinksResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        page = Page.asked(request.page_size, request.page_token)
        async with self.database.connection() as connection:
            if request.link_id:
                link = await links.get(connection, sandbox.id, request.link_id)
                return pb.FindLinksResponse(links=[link] if link else [])
            found = await links.page(connection, sandbox.id, page)
        shown, token = page.cut(found)
        return pb.FindLinksResponse(links=shown, next_page_token=token)

    async def EndLink(self, request: pb.EndLinkRequest) -> pb.EndLinkResponse:
        sandbox = await self.runner.visible(request.sandbox_id, current_caller().scope)
        link = await self.database.query(links.revoke, sandbox.id, request.link_id)
        if not link:
            raise CaissonError(
                Reason.NOT_FOUND,
                f"Sandbox {sandbox.id} has no such link. Give an id from `caisson link ls`, or "
                "the whole link.",
            )
        return pb.EndLinkResponse(link=link)

    async def Quiesce(self, request: pb.QuiesceRequest) -> pb.QuiesceResponse:
        work = quiesce(
            self.database, self.lifecycle, self.reconciler, self.settings.parallel_machines
        )
        return pb.QuiesceResponse(failures=await self.tasks.finish(work))
