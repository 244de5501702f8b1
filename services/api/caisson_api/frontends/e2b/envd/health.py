"""Whether a sandbox runs. Its agent is asked, so that a hung one does not pass for healthy."""

from caisson_api.frontends.e2b.envd.sandbox import by_token
from caisson_api.frontends.e2b.routes import E2bContext, Routes
from caisson_proto.api.v1.file_pb2 import StatFileRequest

routes = Routes()


@routes.on("GET", "/health", keyed=False)
async def health(ctx: E2bContext) -> None:
    sandbox = await by_token(ctx, "root")
    async with sandbox.translating():
        await ctx.router.unary(StatFileRequest(**sandbox.at("/")))
