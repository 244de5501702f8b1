"""/files/compose: joins the parts of an upload into one file, and removes them."""

import posixpath
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b import files
from caisson_api.frontends.e2b.envd.failures import as_envd
from caisson_api.frontends.e2b.envd.sandbox import SandboxHandle, by_token
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2 as pb

routes = Routes()


class Compose(Fields):
    source_paths: tuple[str, ...] = Field(min_length=1, max_length=10_000)
    destination: str = Field(min_length=1)
    username: str = ""


async def _find(sandbox: SandboxHandle, path: str) -> pb.FileInfo | None:
    try:
        found: pb.StatFileResponse = await sandbox.router.unary(
            pb.StatFileRequest(**sandbox.at(path))
        )
    except CaissonError as error:
        if error.reason != Reason.FILE_NOT_FOUND:
            raise
        return None
    return found.info


def _end(info: pb.FileInfo) -> pb.FileInfo | pb.LinkEnd:
    return info.link_end if info.HasField("link_end") else info


async def _check(sandbox: SandboxHandle, asked: Compose) -> None:
    old = await _find(sandbox, asked.destination)
    for path in asked.source_paths:
        if not (source := await _find(sandbox, path)):
            raise E2bError(404, f"source file not found: {path}")
        if _end(source).type != pb.FILE_TYPE_FILE:
            raise E2bError(400, f"source path is not a regular file: {path}")
        # It would be removed with the parts.
        if old and posixpath.normpath(source.path) in (
            posixpath.normpath(each.path) for each in (old, _end(old))
        ):
            raise E2bError(400, f"source path {path} cannot be the same as destination")


async def _joined(sandbox: SandboxHandle, paths: Sequence[str]) -> AsyncGenerator[bytes, None]:
    for path in paths:
        request = pb.ReadFileRequest(**sandbox.at(path))
        async with aclosing(sandbox.router.server_stream(request)) as responses:
            async for response in responses:
                yield response.data


@routes.on("POST", "/files/compose", keyed=False)
async def compose(ctx: E2bContext) -> Response:
    sandbox = await by_token(ctx, "")
    asked = await ctx.body(Compose)
    sandbox = SandboxHandle(ctx.router, sandbox.id, asked.username)
    first = pb.WriteFileRequest(**sandbox.at(asked.destination), method=pb.WRITE_METHOD_IN_PLACE)
    async with sandbox.translating(), aclosing(_joined(sandbox, asked.source_paths)) as content:
        await _check(sandbox, asked)
        with as_envd("write"):
            info = await files.upload(ctx.router, first, content)
    for path in asked.source_paths:
        with suppress(CaissonError):  # The file is whole, and a part may be named twice.
            await ctx.router.unary(pb.RemoveFileRequest(**sandbox.at(path)))
    return JSONResponse(files.naming(info) | {"type": "file"})
