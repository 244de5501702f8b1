# Generated from _async/workers.py by tools/sync_sdk.py. Do not edit.
"""`client.workers`: the hosts that run sandboxes."""

import math

from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson._sync.transport import Resource
from caisson.records import JoinToken, Worker
from caisson_proto.api.v1 import join_pb2
from caisson_proto.api.v1 import worker_pb2 as pb


class Workers(Resource):
    def list(self) -> list[Worker]:
        """Workers, with their drivers, load and warm pools."""
        reply = self._transport.call(pb.ListWorkersRequest(), pb.ListWorkersResponse)
        return [to_record(Worker, worker) for worker in reply.workers]

    def create_token(
        self, *, uses: int = 1, expires_in: Duration = "1h", revoke_earlier: bool = False
    ) -> JoinToken:
        """A token with which `uses` hosts can join the cluster."""
        request = join_pb2.CreateJoinTokenRequest(
            uses=uses,
            expires_in_seconds=math.ceil(seconds(expires_in)),
            revoke_earlier=revoke_earlier,
        )
        reply = self._transport.call(request, join_pb2.CreateJoinTokenResponse)
        return to_record(JoinToken, reply)

    def drain(self, worker_id: str) -> Worker:
        """Begins to move its sandboxes elsewhere. It is empty once `sandboxes` is zero."""
        request = pb.DrainWorkerRequest(id=worker_id)
        return to_record(Worker, (self._transport.call(request, pb.DrainWorkerResponse)).worker)

    def undrain(self, worker_id: str) -> Worker:
        """Lets it have sandboxes again."""
        request = pb.UndrainWorkerRequest(id=worker_id)
        reply = self._transport.call(request, pb.UndrainWorkerResponse)
        return to_record(Worker, reply.worker)

    def remove(self, worker_id: str, *, force: bool = False) -> None:
        """Ends its membership. With `force`, also if it has sandboxes, which are then lost."""
        request = pb.RemoveWorkerRequest(id=worker_id, force=force)
        self._transport.call(request, pb.RemoveWorkerResponse)
