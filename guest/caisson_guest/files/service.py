"""caisson.api.v1.FileService. Each call runs in its own thread, with its user's rights."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import Message

from caisson_guest import accounts, errors, wire
from caisson_guest.calls import Call, Methods, Waiting
from caisson_guest.errors import AgentError, as_text
from caisson_guest.files import archive, content, entries
from caisson_guest.files.watch import Watch
from caisson_guest.threads import BlockingCall
from caisson_proto.api.v1 import file_pb2 as pb

_SERVICE = "caisson.api.v1.FileService"
_BATCH_BYTES = 64 * 1024


class _Job(NamedTuple):
    path: str
    account: accounts.Account
    names: accounts.Accounts
    call: BlockingCall

    def describe(self, path: str) -> pb.FileInfo:
        return entries.describe(path, os.lstat(path), self.names)


def methods() -> Methods:
    return {
        f"{_SERVICE}.ReadFile": _method(pb.ReadFileRequest, "read", _read_file),
        f"{_SERVICE}.WriteFile": _method(pb.WriteFileRequest, "write", _write_file),
        f"{_SERVICE}.ReadFolder": _method(pb.ReadFolderRequest, "read the folder", _read_folder),
        f"{_SERVICE}.WriteFolder": _method(pb.WriteFolderRequest, "unpack into", _write_folder),
        f"{_SERVICE}.ListFiles": _method(pb.ListFilesRequest, "list", _list_files),
        f"{_SERVICE}.StatFile": _method(pb.StatFileRequest, "look at", _stat_file),
        f"{_SERVICE}.MakeFolder": _method(pb.MakeFolderRequest, "make the folder", _make_folder),
        f"{_SERVICE}.MoveFile": _method(pb.MoveFileRequest, "move", _move_file),
        f"{_SERVICE}.RemoveFile": _method(pb.RemoveFileRequest, "remove", _remove_file),
        f"{_SERVICE}.WatchFiles": _method(pb.WatchFilesRequest, "watch", _watch_files),
    }


def _method(
    request_type: type[Message], verb: str, work: Callable[[Any, _Job], Message | None]
) -> Waiting:
    def as_user(request: Any, call: BlockingCall) -> Message | None:
        if not request.path:
            raise AgentError(errors.INVALID_ARGUMENT, "The request names no path.")
        names = accounts.current()
        account = names.find(request.user)
        path = account.resolve(request.path)
        try:
            with accounts.acting_as(account):
                return work(request, _Job(path, account, names, call))
        except OSError as error:
            culprit = error.filename
            is_other = isinstance(culprit, str) and culprit.startswith(path + "/")
            action = f"{verb} {path}" + (f" (at {culprit})" if is_other else "")
            raise errors.from_os_error(error, action) from error
        except RecursionError as error:
            raise AgentError(
                errors.LIMIT_EXCEEDED, f"Cannot {verb} folders nested so deeply. Use a command."
            ) from error

    async def handle(request: Any, call: Call) -> Message | None:
        blocking = BlockingCall(call)
        return await blocking.run(lambda: as_user(request, blocking))

    return Waiting(request_type, handle)


def _uploaded(request: pb.WriteFileRequest | pb.WriteFolderRequest, job: _Job) -> Iterator[bytes]:
    yield request.data
    while not request.last:
        payload = job.call.receive()
        if payload is None:
            raise AgentError(
                errors.INVALID_ARGUMENT,
                "The upload ended before its final message, which sets `last`. Send it again.",
            )
        request = type(request).FromString(payload)
        yield request.data


def _read_file(_: pb.ReadFileRequest, job: _Job) -> None:
    for data in content.read(job.path):
        job.call.send(pb.ReadFileResponse(data=data))


def _write_file(request: pb.WriteFileRequest, job: _Job) -> pb.WriteFileResponse:
    if request.path.endswith("/"):
        raise AgentError(errors.INVALID_ARGUMENT, f"{request.path} names a folder, not a file.")
    with content.overwriting(job.path, request.mode if request.HasField("mode") else None) as file:
        file.writelines(_uploaded(request, job))
    return pb.WriteFileResponse(info=job.describe(job.path))


def _read_folder(_: pb.ReadFolderRequest, job: _Job) -> None:
    for data in archive.pack(job.path):
        job.call.send(pb.ReadFolderResponse(data=data))


def _write_folder(request: pb.WriteFolderRequest, job: _Job) -> pb.WriteFolderResponse:
    archive.unpack(_uploaded(request, job), job.path)
    return pb.WriteFolderResponse(info=job.describe(job.path))


def _list_files(request: pb.ListFilesRequest, job: _Job) -> pb.ListFilesResponse:
    batch: list[pb.FileInfo] = []
    size = 0
    for path, status in entries.walk(job.path, request.depth or 1, skip_forbidden=True):
        if size >= _BATCH_BYTES or len(batch) == wire.MAX_BATCH_ITEMS:
            job.call.send(pb.ListFilesResponse(entries=batch))
            batch, size = [], 0
        batch.append(entries.describe(path, status, job.names))
        size += batch[-1].ByteSize()
    return pb.ListFilesResponse(entries=batch)


def _stat_file(_: pb.StatFileRequest, job: _Job) -> pb.StatFileResponse:
    return pb.StatFileResponse(info=job.describe(job.path))


def _make_folder(_: pb.MakeFolderRequest, job: _Job) -> pb.MakeFolderResponse:
    os.makedirs(job.path, exist_ok=True)
    return pb.MakeFolderResponse(info=job.describe(job.path))


def _move_file(request: pb.MoveFileRequest, job: _Job) -> pb.MoveFileResponse:
    destination = job.account.resolve(request.destination)
    try:
        entries.move(job.path, destination)
    except OSError as error:
        raise errors.from_os_error(error, f"move {job.path} to {destination}") from error
    return pb.MoveFileResponse(info=job.describe(destination))


def _remove_file(_: pb.RemoveFileRequest, job: _Job) -> pb.RemoveFileResponse:
    entries.remove(job.path)
    return pb.RemoveFileResponse()


def _watch_files(request: pb.WatchFilesRequest, job: _Job) -> None:
    with Watch(job.path, request.recursive) as watch:
        job.call.send(pb.WatchFilesResponse())
        while not watch.ended:
            job.call.wait_readable(watch.descriptor)
            for path, change in watch.changes():
                job.call.send(pb.WatchFilesResponse(path=as_text(path), change=change))
