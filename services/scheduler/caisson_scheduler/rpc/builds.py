"""BuildService."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import Database
from caisson_lib.model.scopes import requested_scope
from caisson_lib.rpc.caller import current_caller
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.api.v1 import build_pb2 as pb
from caisson_proto.scheduler.v1.fleet_pb2 import LocateUploadResponse
from caisson_proto.vmm.v1.builder_pb2 import HasUploadRequest
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.controllers.builds import BuildController
from caisson_scheduler.db import builds, key_loans, snapshots, templates
from caisson_scheduler.keys.record_cipher import RecordCipher
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.key_rules import builds_tenant
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.placement import candidates
from caisson_scheduler.model.shape import default_shape, requested_shape
from caisson_scheduler.model.template_names import name_and_tags
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.operations.catalog import Catalog

_POLL_SECONDS = 0.2
# The api tries them in turn, and does not say when it is done. Each is lent the key meanwhile.
_UPLOAD_WORKERS = 3
_UPLOAD_SECONDS = 3600


@dataclass
class BuildServicer:
    controller: BuildController
    catalog: Catalog
    cipher: RecordCipher
    settings: SchedulerSettings
    database: Database
    vmm: VmmClient
    tasks: Tasks

    async def _read(self, build_id: str) -> pb.Build:
        return await self.database.query(builds.require, build_id, current_caller().scope)

    async def CreateBuild(self, request: pb.CreateBuildRequest) -> pb.CreateBuildResponse:
        scope = requested_scope(request.scope, current_caller().scope)
        name, tags = name_and_tags(request.template, request.tags)
        shape = requested_shape(request.shape, default_shape(self.settings))
        known = await self.catalog.known_workers()
        candidates(known, PlacementRequest(shape))
        if any(worker.offers(name) for worker in known):
            raise CaissonError(
                Reason.ALREADY_EXISTS, f"{name!r} is a built-in template. Choose another name."
            )
        shared = request.shared if request.HasField("shared") else None
        async with self.database.transaction() as connection:
            await snapshots.check_name_free(connection, scope, name)
            template_id = await templates.ensure(connection, name, scope)
            build_id = await builds.insert(connection, template_id, tags, shared, shape)
        return pb.CreateBuildResponse(build=await self._read(build_id))

    async def StartBuild(self, request: pb.StartBuildRequest) -> pb.StartBuildResponse:
        build = await self._read(request.build_id)
        await self.tasks.finish(self.controller.start(build, request))
        return pb.StartBuildResponse(build=await self._read(build.id))

    async def GetBuild(self, request: pb.GetBuildRequest) -> pb.GetBuildResponse:
        return pb.GetBuildResponse(build=await self._read(request.build_id))

    async def ListBuilds(self, request: pb.ListBuildsRequest) -> pb.ListBuildsResponse:
        page, scope = Page.asked(request.page_size, request.page_token), current_caller().scope
        async with self.database.connection() as connection:
            name = request.template
            template_id = name and (await templates.require(connection, name, scope)).id
            found, token = await builds.page(connection, scope, template_id, page)
        return pb.ListBuildsResponse(builds=found, next_page_token=token)

    async def ReadBuildLog(
        self, request: pb.ReadBuildLogRequest
    ) -> AsyncIterator[pb.ReadBuildLogResponse]:
        offset = request.offset
        while True:
            # In this order, so that no line can come after the end has been seen.
            build = await self._read(request.build_id)
            if stored := await self.database.query(builds.lines, build.id, offset):
                lines = [await self.cipher.open_line(build.id, line) for line in stored]
                offset += len(lines)
                yield pb.ReadBuildLogResponse(lines=lines)
            elif request.follow and not build.HasField("end_time"):
                await asyncio.sleep(_POLL_SECONDS)
            else:
                return

    async def CancelBuild(self, request: pb.CancelBuildRequest) -> pb.CancelBuildResponse:
        build = await self._read(request.build_id)
        await self.database.query(builds.fail, build.id, "It was cancelled.")
        return pb.CancelBuildResponse(build=await self._read(build.id))

    async def FindUpload(self, request: pb.FindUploadRequest) -> pb.FindUploadResponse:
        found = await locate_upload(self.database, self.catalog, request.template)
        asked = HasUploadRequest(scope=found.scope, name=request.name)
        worker = self.vmm.builder(found.addresses[0])
        return pb.FindUploadResponse(present=(await worker.HasUpload(asked)).present)

    async def WriteUpload(self, _: AsyncIterator[pb.WriteUploadRequest]) -> pb.WriteUploadResponse:
        """The api sends uploads to a worker. Only one of an earlier release calls this."""
        raise CaissonError(Reason.UNAVAILABLE, "The api is being upgraded. Send the upload again.")


async def locate_upload(database: Database, catalog: Catalog, name: str) -> LocateUploadResponse:
    template = await database.query(templates.require_own, name, current_caller().scope)
    online = [each.report.address for each in await catalog.known_workers() if each.online]
    chosen = online[:_UPLOAD_WORKERS]
    for address in chosen:
        await database.query(
            key_loans.lend, new_id(), address, [builds_tenant(template.scope)], _UPLOAD_SECONDS
        )
    return LocateUploadResponse(addresses=chosen, scope=template.scope)
