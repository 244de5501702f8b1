"""Snapshots, which E2B counts as templates."""

from typing import Any

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.control.listing import Paging
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1 import snapshot_pb2 as pb

routes = Routes()


class Take(Fields):
    name: str = ""
    memory: bool = True


class Query(Paging):
    sandboxID: str = ""
    name: str = ""


def _view(snapshot: pb.Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.id, "names": [snapshot.name] if snapshot.name else []}


@routes.on("POST", "/sandboxes/{sandbox_id}/snapshots")
async def take(ctx: E2bContext) -> Response:
    asked = await ctx.body(Take)
    request = pb.CreateSnapshotRequest(
        sandbox_id=ctx.param("sandbox_id"),
        name=asked.name,
        move_name=True,
        disks_only=not asked.memory,
    )
    return JSONResponse(_view((await ctx.router.unary(request)).snapshot), 201)


@routes.on("GET", "/snapshots")
async def list_snapshots(ctx: E2bContext) -> Response:
    asked = ctx.query(Query)
    request = pb.ListSnapshotsRequest(
        sandbox_id=asked.sandboxID,
        name=asked.name,
        page_size=asked.limit,
        page_token=asked.nextToken,
    )
    found = await ctx.router.unary(request)
    return views.page([*map(_view, found.snapshots)], found.next_page_token)
