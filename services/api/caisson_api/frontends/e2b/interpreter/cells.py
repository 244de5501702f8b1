"""Running cells, and the contexts that they run in."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b.envd.sandbox import SandboxHandle, by_token
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.interpreter.lines import LineEncoder, line
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.http.exchange import JSON
from caisson_api.model.tokens import Purpose
from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import code_pb2 as pb

routes = Routes()


class Cell(Fields):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(Fields):
    language: str | None = None
    cwd: str | None = None


@asynccontextmanager
async def _admitted(ctx: E2bContext) -> AsyncIterator[SandboxHandle]:
    """For contexts the SDKs send only the traffic token."""
    by_access = "x-access-token" in ctx.request.headers
    sandbox = await by_token(ctx, "", Purpose.ACCESS if by_access else Purpose.TRAFFIC)
    async with sandbox.translating():
        yield sandbox


@routes.on("POST", "/execute", keyed=False)
async def execute(ctx: E2bContext) -> None:
    sandbox = await by_token(ctx, "")
    asked = await ctx.body(Cell)
    request = pb.RunCodeRequest(
        sandbox_id=sandbox.id,
        code=asked.code,
        context_id=asked.context_id or "",
        language=asked.language or "",
        env=asked.env_vars,
    )
    exchange, lines = ctx.exchange, LineEncoder()
    async with exchange.while_connected():
        try:
            async with (
                # The SDKs skip a type that they do not know, but not a blank line.
                exchange.keeping_alive(JSON, line("keepalive")),
                sandbox.translating(),
                aclosing(ctx.router.server_stream(request)) as events,
            ):
                async for event in events:
                    if record := lines.of(event, time.time_ns()):
                        await exchange.write(JSON, record)
        except (CaissonError, E2bError) as error:
            if not exchange.begun:
                raise
            failure = line("error", name="SandboxError", value=error.message, traceback="")
            await exchange.write(JSON, failure)
        await exchange.write(JSON, line("end_of_execution"), more=False)


def _view(context: pb.CodeContext) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


@routes.on("POST", "/contexts", keyed=False)
async def create_context(ctx: E2bContext) -> Response:
    async with _admitted(ctx) as sandbox:
        asked = await ctx.body(NewContext)
        request = pb.CreateContextRequest(
            sandbox_id=sandbox.id, language=asked.language or "", cwd=asked.cwd or ""
        )
        return JSONResponse(_view((await ctx.router.unary(request)).context))


@routes.on("GET", "/contexts", keyed=False)
async def list_contexts(ctx: E2bContext) -> Response:
    async with _admitted(ctx) as sandbox:
        found = await ctx.router.unary(pb.ListContextsRequest(sandbox_id=sandbox.id))
    return JSONResponse([*map(_view, found.contexts)])


@routes.on("POST", "/contexts/{id}/restart", keyed=False)
async def restart_context(ctx: E2bContext) -> None:
    async with _admitted(ctx) as sandbox:
        await ctx.router.unary(
            pb.RestartContextRequest(sandbox_id=sandbox.id, context_id=ctx.param("id"))
        )


@routes.on("DELETE", "/contexts/{id}", keyed=False)
async def delete_context(ctx: E2bContext) -> None:
    async with _admitted(ctx) as sandbox:
        await ctx.router.unary(
            pb.DeleteContextRequest(sandbox_id=sandbox.id, context_id=ctx.param("id"))
        )
