"""`client.snapshots`. A snapshot is made by `box.snapshot()`."""

from caisson._async.transport import AsyncResource
from caisson._model.convert import to_record
from caisson.records import Snapshot
from caisson_proto.api.v1 import snapshot_pb2 as pb


class AsyncSnapshots(AsyncResource):
    async def delete(self, snapshot: str | Snapshot) -> None:
        """Deletes a snapshot, by name or id. Sandboxes that were started from it go on."""
        reference = snapshot if isinstance(snapshot, str) else snapshot.id
        request = pb.DeleteSnapshotRequest(snapshot=reference)
        await self._transport.call(request, pb.DeleteSnapshotResponse)

    async def list(
        self, sandbox_id: str | None = None, *, limit: int | None = None
    ) -> list[Snapshot]:
        """All snapshots, or one sandbox's, newest first."""
        request = pb.ListSnapshotsRequest(sandbox_id=sandbox_id or "")
        snapshots = await self._transport.collect(request, pb.ListSnapshotsResponse, limit)
        return [to_record(Snapshot, snapshot) for snapshot in snapshots]
