"""Whether a sandbox runs. Its agent is asked, so that a hung one does not pass for healthy."""

from starlette.responses import Response

from caisson_api.frontends.e2b.envd.session import by_token
from caisson_api.frontends.e2b.routing import Call, Routes
from caisson_proto.api.v1.file_pb2 import StatFileRequest

routes = Routes()


@routes.on("GET", "/health", keyed=False)
async def health(call: Call) -> Response:
    session = await by_token(call, "root")
    async with session.translating():
        await call.relay.ask(StatFileRequest(**session.at("/")))
    return Response(status_code=204)
