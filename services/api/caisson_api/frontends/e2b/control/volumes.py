"""Volumes' records. Their contents have routes of their own, which take the volume's token."""

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.model.tokens import Purpose
from caisson_proto.api.v1 import volume_pb2 as pb

routes = Routes()


class Create(Fields):
    name: str


def _view(volume: pb.Volume) -> dict[str, str]:
    return {"volumeID": volume.id, "name": volume.name}


async def _with_token(ctx: E2bContext, volume: pb.Volume) -> dict[str, str]:
    return _view(volume) | {"token": await ctx.tokens.mint(Purpose.VOLUME, volume.id)}


@routes.on("POST", "/volumes")
async def create(ctx: E2bContext) -> Response:
    created = await ctx.router.unary(pb.CreateVolumeRequest(name=(await ctx.body(Create)).name))
    return JSONResponse(await _with_token(ctx, created.volume), 201)


@routes.on("GET", "/volumes/{volume_id}")
async def info(ctx: E2bContext) -> Response:
    found = await ctx.router.unary(pb.GetVolumeRequest(name=ctx.param("volume_id")))
    return JSONResponse(await _with_token(ctx, found.volume))


@routes.on("GET", "/volumes")
async def list_volumes(ctx: E2bContext) -> Response:
    """E2B's list has no pages."""
    volumes: list[dict[str, str]] = []
    request = pb.ListVolumesRequest(page_size=1000)
    while True:
        found = await ctx.router.unary(request)
        volumes += map(_view, found.volumes)
        if not found.next_page_token:
            return JSONResponse(volumes)
        request.page_token = found.next_page_token


@routes.on("DELETE", "/volumes/{volume_id}")
async def delete(ctx: E2bContext) -> None:
    await ctx.router.unary(pb.DeleteVolumeRequest(name=ctx.param("volume_id")))
