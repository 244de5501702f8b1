"""SnapshotService."""

from functools import partial

from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import snapshot_pb2 as pb
from caisson_scheduler.db import idempotency, snapshots
from caisson_scheduler.model.ids import is_name
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.states import Action
from caisson_scheduler.operations import calls
from caisson_scheduler.operations.begin import Call, Transitions
from caisson_scheduler.operations.deps import Backends


class SnapshotServicer:
    def __init__(self, backends: Backends, moves: Transitions) -> None:
        self._database = backends.database
        self._moves = moves

    async def CreateSnapshot(self, request: pb.CreateSnapshotRequest) -> pb.CreateSnapshotResponse:
        scope = current_caller().scope
        keyed = idempotency.identify(scope, request.idempotency_key, request)
        call = Call(Action.SNAPSHOT, scope, keyed, detail=partial(calls.snapshot, request))
        outcome = await self._moves.perform(request.sandbox_id, call)
        async with self._database.connection() as connection:
            snapshot = await snapshots.require(connection, outcome.result_ids[0], scope)
        return pb.CreateSnapshotResponse(snapshot=snapshot.to_proto())

    async def ListSnapshots(self, request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
        page, scope = Page.asked(request.page_size, request.page_token), current_caller().scope
        if any(text and not is_name(text) for text in (request.sandbox_id, request.name)):
            return pb.ListSnapshotsResponse()
        async with self._database.connection() as connection:
            found = await snapshots.page(connection, scope, request.sandbox_id, request.name, page)
        shown, token = page.cut(found, [snapshot.to_proto() for snapshot in found])
        return pb.ListSnapshotsResponse(snapshots=shown, next_page_token=token)

    async def DeleteSnapshot(self, request: pb.DeleteSnapshotRequest) -> pb.DeleteSnapshotResponse:
        async with self._database.connection() as connection:
            snapshot = await snapshots.require(connection, request.snapshot, current_caller().scope)
            await snapshots.delete(connection, snapshot.id)
        return pb.DeleteSnapshotResponse()
