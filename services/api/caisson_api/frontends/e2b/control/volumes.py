"""Volumes' records. Their contents have routes of their own, which take the volume's token."""

from starlette.responses import JSONResponse, Response

from caisson_api.auth.tokens import Purpose
from caisson_api.frontends.e2b.routing import Call, Fields, Routes
from caisson_proto.api.v1 import volume_pb2 as pb

routes = Routes()


class Create(Fields):
    name: str


def _view(volume: pb.Volume) -> dict[str, str]:
    return {"volumeID": volume.id, "name": volume.name}


async def _with_token(call: Call, volume: pb.Volume) -> dict[str, str]:
    return _view(volume) | {"token": await call.relay.tokens.mint(Purpose.VOLUME, volume.id)}


@routes.on("POST", "/volumes")
async def create(call: Call) -> Response:
    created = await call.relay.ask(pb.CreateVolumeRequest(name=(await call.body(Create)).name))
    return JSONResponse(await _with_token(call, created.volume), 201)


@routes.on("GET", "/volumes/{volume_id}")
async def info(call: Call) -> Response:
    found = await call.relay.ask(pb.GetVolumeRequest(name=call.param("volume_id")))
    return JSONResponse(await _with_token(call, found.volume))


@routes.on("GET", "/volumes")
async def list_volumes(call: Call) -> Response:
    """E2B's list has no pages."""
    volumes: list[dict[str, str]] = []
    request = pb.ListVolumesRequest(page_size=1000)
    while True:
        found = await call.relay.ask(request)
        volumes += map(_view, found.volumes)
        if not found.next_page_token:
            return JSONResponse(volumes)
        request.page_token = found.next_page_token


@routes.on("DELETE", "/volumes/{volume_id}")
async def delete(call: Call) -> Response:
    await call.relay.ask(pb.DeleteVolumeRequest(name=call.param("volume_id")))
    return Response(status_code=204)
