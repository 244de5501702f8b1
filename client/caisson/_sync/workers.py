# Generated from _async/workers.py by tools/sync_sdk.py. Do not edit.
"""`client.workers`: the machines that run sandboxes."""

from caisson._convert import to_record
from caisson._sync.transport import Resource
from caisson.records import Worker
from caisson_proto.api.v1 import worker_pb2 as pb


class Workers(Resource):
    def list(self) -> list[Worker]:
        """Workers, with their drivers, load and warm pools."""
        reply = self._transport.call(pb.ListWorkersRequest(), pb.ListWorkersResponse)
        return [to_record(Worker, worker) for worker in reply.workers]
