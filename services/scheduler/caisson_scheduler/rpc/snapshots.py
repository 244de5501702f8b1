"""SnapshotService."""

from caisson_lib.database import Database
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import snapshot_pb2 as pb
from caisson_scheduler.db import idempotency, snapshots
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.model.ids import is_name
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.operations.resume import Resume
from caisson_scheduler.operations.snapshot import TakeSnapshot


class SnapshotServicer:
    def __init__(self, database: Database, lifecycle: Lifecycle) -> None:
        self._database = database
        self._lifecycle = lifecycle

    async def CreateSnapshot(self, request: pb.CreateSnapshotRequest) -> pb.CreateSnapshotResponse:
        scope = current_caller().scope
        key = idempotency.identify(scope, request.idempotency_key, request)
        draft = TakeSnapshot(
            snapshot_name=request.name,
            moves_name=request.move_name,
            temporary=request.temporary,
            lifetime_seconds=request.lifetime_seconds,
            disks_only=request.disks_only,
        )
        if request.disks_only:
            sandbox = await self._lifecycle.runner.settled(request.sandbox_id, scope)
            if sandbox.preempted in (Preempted.BUSY, Preempted.IDLE):  # Its guest must flush them.
                await self._lifecycle.perform(sandbox.id, Resume(), scope)
        outcome = await self._lifecycle.perform(request.sandbox_id, draft, scope, key)
        snapshot = await self._database.query(snapshots.require, outcome.result_ids[0], scope)
        return pb.CreateSnapshotResponse(snapshot=snapshot.to_proto())

    async def ListSnapshots(self, request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
        page, scope = Page.asked(request.page_size, request.page_token), current_caller().scope
        if any(text and not is_name(text) for text in (request.sandbox_id, request.name)):
            return pb.ListSnapshotsResponse()
        found = await self._database.query(
            snapshots.page, scope, request.sandbox_id, request.name, page
        )
        shown, token = page.cut([(each.position, each.to_proto()) for each in found])
        return pb.ListSnapshotsResponse(snapshots=shown, next_page_token=token)

    async def DeleteSnapshot(self, request: pb.DeleteSnapshotRequest) -> pb.DeleteSnapshotResponse:
        async with self._database.connection() as connection:
            snapshot = await snapshots.require(connection, request.snapshot, current_caller().scope)
            await snapshots.delete(connection, snapshot.id)
        return pb.DeleteSnapshotResponse()
