"""VolumeService."""

from caisson_lib.database import Database
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import volume_pb2 as pb
from caisson_scheduler.db import idempotency, volumes
from caisson_scheduler.model.paging import Page
from caisson_scheduler.operations.volumes import Volumes


class VolumeServicer:
    def __init__(self, database: Database, operations: Volumes) -> None:
        self._database = database
        self._volumes = operations

    async def CreateVolume(self, request: pb.CreateVolumeRequest) -> pb.CreateVolumeResponse:
        scope = current_caller().scope
        key = idempotency.identify(scope, request.idempotency_key, request)
        volume = await self._volumes.create(scope, request.name, request.size_mib, key)
        return pb.CreateVolumeResponse(volume=volume.to_proto())

    async def GetVolume(self, request: pb.GetVolumeRequest) -> pb.GetVolumeResponse:
        volume = await self._database.query(volumes.require, request.name, current_caller().scope)
        return pb.GetVolumeResponse(volume=volume.to_proto())

    async def ListVolumes(self, request: pb.ListVolumesRequest) -> pb.ListVolumesResponse:
        page = Page.asked(request.page_size, request.page_token)
        found = await self._database.query(volumes.page, current_caller().scope, page)
        shown, token = page.cut([(each.position, each.to_proto()) for each in found])
        return pb.ListVolumesResponse(volumes=shown, next_page_token=token)

    async def SaveVolume(self, request: pb.SaveVolumeRequest) -> pb.SaveVolumeResponse:
        await self._volumes.save(current_caller().scope, request.name)
        return pb.SaveVolumeResponse()

    async def DeleteVolume(self, request: pb.DeleteVolumeRequest) -> pb.DeleteVolumeResponse:
        await self._volumes.delete(current_caller().scope, request.name)
        return pb.DeleteVolumeResponse()
