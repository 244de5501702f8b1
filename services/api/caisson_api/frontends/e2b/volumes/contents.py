"""/volumecontent: a volume's files, for the bearer of its token."""

import posixpath
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import JSONResponse, Response

from caisson_api.frontends.e2b import files
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.files import Uint32
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_api.frontends.e2b.volumes.access import Mounted, mounted
from caisson_api.http.exchange import BYTES, JSON
from caisson_api.model.tokens import Purpose
from caisson_proto.api.v1 import file_pb2 as pb

routes = Routes()

_BASE = "/volumecontent/{volume_id}"
_TYPES = {
    pb.FILE_TYPE_FILE: "file",
    pb.FILE_TYPE_FOLDER: "directory",
    pb.FILE_TYPE_SYMLINK: "symlink",
}
_Id = Annotated[int, Field(ge=0, lt=2**32 - 1)]


class Path(Fields):
    path: Annotated[str, Field(min_length=1)]


class Listing(Path):
    depth: Uint32 = 1


class Ownership(Fields):
    uid: _Id | None = None
    gid: _Id | None = None
    mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None


class Creation(Path, Ownership):
    force: bool = False


def _entry(info: pb.FileInfo) -> dict[str, Any]:
    return {
        **files.naming(info),
        "type": _TYPES.get(info.type, "unknown"),
        "size": info.size,
        "mode": info.mode,
        "uid": info.uid,
        "gid": info.gid,
        "atime": info.access_time.ToJsonString(),
        "mtime": info.modify_time.ToJsonString(),
        "ctime": info.change_time.ToJsonString(),
    } | ({"target": info.symlink_target} if info.symlink_target else {})


def _listed(info: pb.FileInfo) -> dict[str, Any] | None:
    """A volume that has never been written to still has the file system's own folder."""
    return None if info.path == "/lost+found" else _entry(info)


async def _admit(ctx: E2bContext, writing: bool) -> AbstractAsyncContextManager[Mounted]:
    _, _, token = ctx.request.headers.get("authorization", "").strip().partition(" ")
    volume_id, key_id = await ctx.tokens.claim(Purpose.VOLUME, token)
    if volume_id != ctx.param("volume_id"):
        raise E2bError(401, "The token is another volume's.")
    await ctx.authenticator.admit_token(key_id)
    return mounted(ctx.router, volume_id, writing)


async def _change(ctx: E2bContext, mount: Mounted, path: str, wanted: Ownership) -> dict[str, Any]:
    change = pb.ChangeFileRequest(
        **mount.at(path), uid=wanted.uid, gid=wanted.gid, mode=wanted.mode
    )
    return _entry((await ctx.router.unary(change)).info)


@routes.on("GET", f"{_BASE}/path", keyed=False)
async def describe(ctx: E2bContext) -> Response:
    path = ctx.query(Path).path
    async with await _admit(ctx, writing=False) as mount:
        found = await ctx.router.unary(pb.StatFileRequest(**mount.at(path)))
    return JSONResponse(_entry(found.info))


@routes.on("PATCH", f"{_BASE}/path", keyed=False)
async def change(ctx: E2bContext) -> Response:
    mounting = await _admit(ctx, writing=True)
    path, wanted = ctx.query(Path).path, await ctx.body(Ownership)
    async with mounting as mount:
        return JSONResponse(await _change(ctx, mount, path, wanted))


@routes.on("DELETE", f"{_BASE}/path", keyed=False)
async def remove(ctx: E2bContext) -> None:
    path = ctx.query(Path).path
    if not posixpath.normpath(f"/{path}").strip("/"):
        raise E2bError(400, "The volume's root cannot be removed. Destroy the volume instead.")
    async with await _admit(ctx, writing=True) as mount:
        await ctx.router.unary(pb.RemoveFileRequest(**mount.at(path)))


@routes.on("GET", f"{_BASE}/dir", keyed=False)
async def list_folder(ctx: E2bContext) -> None:
    query, mounting = ctx.query(Listing), await _admit(ctx, writing=False)
    await ctx.exchange.read_all()
    async with mounting as mount, ctx.exchange.while_connected():
        request = pb.ListFilesRequest(**mount.at(query.path), depth=query.depth)
        async with aclosing(files.listing(ctx.router, request, _listed)) as pieces:
            async for piece in pieces:
                await ctx.exchange.write(JSON, piece)
    await ctx.exchange.write(JSON, b"", more=False)


@routes.on("POST", f"{_BASE}/dir", keyed=False)
async def make_folder(ctx: E2bContext) -> Response:
    query = ctx.query(Creation)
    async with await _admit(ctx, writing=True) as mount:
        if not query.force:
            parent = posixpath.dirname(query.path.rstrip("/")) or "/"
            await ctx.router.unary(pb.StatFileRequest(**mount.at(parent)))
        made = await ctx.router.unary(pb.MakeFolderRequest(**mount.at(query.path)))
        if made.existed and not query.force:
            raise E2bError(409, f"{made.info.path} exists already. Pass `force` to allow that.")
        return JSONResponse(await _change(ctx, mount, query.path, query), 201)


@routes.on("GET", f"{_BASE}/file", keyed=False)
async def download(ctx: E2bContext) -> None:
    path, mounting = ctx.query(Path).path, await _admit(ctx, writing=False)
    await ctx.exchange.read_all()
    async with mounting as mount:
        await files.download(ctx.router, pb.ReadFileRequest(**mount.at(path)), ctx.exchange)
    # Only now, so that a helper sandbox is gone by the time that the client goes on.
    await ctx.exchange.write(BYTES, b"", more=False)


@routes.on("PUT", f"{_BASE}/file", keyed=False)
async def upload(ctx: E2bContext) -> Response:
    query = ctx.query(Creation)
    if ctx.request.headers.get("content-encoding", "identity").lower() != "identity":
        raise E2bError(400, "Send a volume's file without a Content-Encoding.")
    method = pb.WRITE_METHOD_UNSPECIFIED if query.force else pb.WRITE_METHOD_EXCLUSIVE
    async with await _admit(ctx, writing=True) as mount:
        first = pb.WriteFileRequest(**mount.at(query.path), method=method, mode=query.mode)
        await files.upload(ctx.router, first, ctx.request.stream())
        return JSONResponse(await _change(ctx, mount, query.path, query), 201)
