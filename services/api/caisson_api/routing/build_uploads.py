"""Sends a build's upload to a worker. The scheduler only says which, and whose upload it is."""

from collections.abc import AsyncIterator

from caisson_api.clients.channels import FleetStub
from caisson_api.routing.replay import Replay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_proto.api.v1.build_pb2 import WriteUploadResponse
from caisson_proto.scheduler.v1.fleet_pb2 import LocateUploadRequest
from caisson_proto.vmm.v1.builder_pb2 import StoreUploadRequest
from caisson_proto.vmm.v1.builder_pb2_grpc import BuilderServiceStub


async def write_upload(
    fleet: FleetStub, workers: WorkerChannels, replay: Replay
) -> WriteUploadResponse:
    locate = LocateUploadRequest(template=replay.first.template)
    where = await fleet.LocateUpload(locate, timeout=None)

    async def parts() -> AsyncIterator[StoreUploadRequest]:
        async for part in replay:
            yield StoreUploadRequest(
                scope=where.scope, name=part.name, data=part.data, last=part.last
            )

    for address in where.addresses:
        try:
            await BuilderServiceStub(workers.to(address)).StoreUpload(parts())
            return WriteUploadResponse()
        except CaissonError as error:
            # A worker of an earlier release takes this call from the scheduler alone.
            if error.reason != Reason.PERMISSION_DENIED:
                raise
        if not replay.whole:
            break
    raise CaissonError(
        Reason.UNAVAILABLE, "No worker took the upload. Upgrade the workers, and send it again."
    )
