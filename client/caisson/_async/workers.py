"""`client.workers`: the machines that run sandboxes."""

from caisson._async.transport import AsyncResource
from caisson._convert import to_record
from caisson.records import Worker
from caisson_proto.api.v1 import worker_pb2 as pb


class AsyncWorkers(AsyncResource):
    async def list(self) -> list[Worker]:
        """Workers, with their drivers, load and warm pools."""
        reply = await self._transport.call(pb.ListWorkersRequest(), pb.ListWorkersResponse)
        return [to_record(Worker, worker) for worker in reply.workers]
