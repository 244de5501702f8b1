"""filesystem.Filesystem, apart from its watches."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from caisson_api.frontends.e2b.envd.connect import ConnectError, Document, Message, Rpc, Service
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
async def _stat(rpc: Rpc, request: Path) -> Document:
    with as_envd("stat"):
        found = await rpc.session.relay.ask(pb.StatFileRequest(**rpc.session.at(request.path)))
    return {"entry": entry(found.info)}


@service.unary("MakeDir", Path)
async def _make_dir(rpc: Rpc, request: Path) -> Document:
    with as_envd("mkdir"):
        made = await rpc.session.relay.ask(pb.MakeFolderRequest(**rpc.session.at(request.path)))
    if made.existed:
        raise ConnectError("already_exists", f"directory already exists: {made.info.path}")
    return {"entry": entry(made.info)}


@service.unary("Move", Move)
async def _move(rpc: Rpc, request: Move) -> Document:
    move = pb.MoveFileRequest(**rpc.session.at(request.source), destination=request.destination)
    with as_envd("move"):
        return {"entry": entry((await rpc.session.relay.ask(move)).info)}


@service.piecemeal("ListDir", ListDir)
async def _list_dir(rpc: Rpc, request: ListDir) -> AsyncGenerator[bytes, None]:
    native = pb.ListFilesRequest(**rpc.session.at(request.path), depth=request.depth)
    with as_envd("list"):
        async with aclosing(listing(rpc.session.relay, native, entry, b'{"entries":')) as pieces:
            async for piece in pieces:
                yield piece
    yield b"}"


@service.unary("Remove", Path)
async def _remove(rpc: Rpc, request: Path) -> Document:
    if not request.path:
        raise ConnectError("invalid_argument", "Name the path to remove.")
    try:
        await rpc.session.relay.ask(pb.RemoveFileRequest(**rpc.session.at(request.path)))
    except CaissonError as error:
        if error.reason != Reason.FILE_NOT_FOUND:
            raise translate("remove", error) from None
    return {}
