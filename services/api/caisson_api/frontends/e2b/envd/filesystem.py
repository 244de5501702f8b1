"""filesystem.Filesystem, apart from its watches."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from caisson_api.frontends.e2b.envd.connect import Call, ConnectError, Document, Message, Service
from caisson_api.frontends.e2b.envd.entries import entry
from caisson_api.frontends.e2b.envd.failures import as_envd, translate
from caisson_api.frontends.e2b.files import Uint32, listing
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2 as pb

service = Service("filesystem.Filesystem")


class Path(Message):
    path: str = ""


class ListDir(Path):
    depth: Uint32 = 1


class Move(Message):
    source: str
    destination: str


@service.unary("Stat", Path)
async def _stat(call: Call, request: Path) -> Document:
    with as_envd("stat"):
        found = await call.router.unary(pb.StatFileRequest(**call.sandbox.at(request.path)))
    return {"entry": entry(found.info)}


@service.unary("MakeDir", Path)
async def _make_dir(call: Call, request: Path) -> Document:
    with as_envd("mkdir"):
        made = await call.router.unary(pb.MakeFolderRequest(**call.sandbox.at(request.path)))
    if made.existed:
        raise ConnectError("already_exists", f"directory already exists: {made.info.path}")
    return {"entry": entry(made.info)}


@service.unary("Move", Move)
async def _move(call: Call, request: Move) -> Document:
    move = pb.MoveFileRequest(**call.sandbox.at(request.source), destination=request.destination)
    with as_envd("move"):
        return {"entry": entry((await call.router.unary(move)).info)}


@service.chunked_unary("ListDir", ListDir)
async def _list_dir(call: Call, request: ListDir) -> AsyncGenerator[bytes, None]:
    native = pb.ListFilesRequest(**call.sandbox.at(request.path), depth=request.depth)
    with as_envd("list"):
        async with aclosing(listing(call.router, native, entry, b'{"entries":')) as pieces:
            async for piece in pieces:
                yield piece
    yield b"}"


@service.unary("Remove", Path)
async def _remove(call: Call, request: Path) -> Document:
    if not request.path:
        raise ConnectError("invalid_argument", "Name the path to remove.")
    try:
        await call.router.unary(pb.RemoveFileRequest(**call.sandbox.at(request.path)))
    except CaissonError as error:
        if error.reason != Reason.FILE_NOT_FOUND:
            raise translate("remove", error) from None
    return {}
