"""caisson.api.v1.FileService. Each call runs in its own thread, with its user's rights."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import Message

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError, as_text
from caisson_guest.rpc import bulk, wire
from caisson_guest.rpc.calls import AsyncMethod, Call, Methods
from caisson_guest.rpc.threads import BlockingCall, in_thread
from caisson_guest.services.files import archive, content, durable, entries, metadata, writing
from caisson_guest.services.files.watch import Change, Watch
from caisson_guest.services.files.watchers import Watchers
from caisson_guest.system import accounts, linux
from caisson_proto.api.v1 import file_pb2 as pb

_SERVICE = "caisson.api.v1.FileService"
_BATCH_BYTES = 64 * 1024
_Part = TypeVar("_Part", pb.WriteFileRequest, pb.WriteFolderRequest)


class _Job(NamedTuple):
    path: str
    account: accounts.Account
    names: accounts.Accounts
    call: BlockingCall

    def describe(self, path: str) -> pb.FileInfo:
        return metadata.describe(path, os.lstat(path), self.names)

    def report(self, described: bool, change: Change) -> pb.WatchFilesResponse:
        path, kind = change
        report = pb.WatchFilesResponse(path=as_text(path), change=kind)
        if described and kind not in (pb.FILE_CHANGE_REMOVED, pb.FILE_CHANGE_RENAMED):
            with suppress(OSError):
                report.info.CopyFrom(self.describe(os.path.join(self.path, path)))
        return report


def methods() -> Methods:
    linux.proc()
    watchers = Watchers()
    return {
        f"{_SERVICE}.ReadFile": _method(pb.ReadFileRequest, "read", _read_file),
        f"{_SERVICE}.WriteFile": _method(pb.WriteFileRequest, "write", _write_file),
        f"{_SERVICE}.ReadFolder": _method(pb.ReadFolderRequest, "read the folder", _read_folder),
        f"{_SERVICE}.WriteFolder": _method(pb.WriteFolderRequest, "unpack into", _write_folder),
        f"{_SERVICE}.ListFiles": _method(pb.ListFilesRequest, "list", _list_files),
        f"{_SERVICE}.StatFile": _method(pb.StatFileRequest, "look at", _stat_file),
        f"{_SERVICE}.MakeFolder": _method(pb.MakeFolderRequest, "make the folder", _make_folder),
        f"{_SERVICE}.MoveFile": _method(pb.MoveFileRequest, "move", _move_file),
        f"{_SERVICE}.ChangeFile": _method(pb.ChangeFileRequest, "change", _change_file),
        f"{_SERVICE}.RemoveFile": _method(pb.RemoveFileRequest, "remove", _remove_file),
        f"{_SERVICE}.WatchFiles": _method(pb.WatchFilesRequest, "watch", _watch_files),
        f"{_SERVICE}.CreateWatcher": _method(
            pb.CreateWatcherRequest, "watch", partial(_create_watcher, watchers)
        ),
        f"{_SERVICE}.PollWatcher": in_thread(pb.PollWatcherRequest, watchers.poll),
        f"{_SERVICE}.DeleteWatcher": in_thread(pb.DeleteWatcherRequest, watchers.delete),
    }


def _method(
    request_type: type[Message], verb: str, work: Callable[[Any, _Job], Message | None]
) -> AsyncMethod:
    def as_user(request: Any, call: BlockingCall) -> Message | None:
        if not request.path:
            raise AgentError(errors.INVALID_ARGUMENT, "The request names no path.")
        names = accounts.current()
        account = names.find(request.user)
        if request.access.root:
            root = account.resolve(request.access.root)
            try:
                linux.confine_thread(root)
            except OSError as error:
                raise errors.from_os_error(error, f"use {root} as the root") from error
            account = account._replace(home="/")
        path = account.resolve(request.path)
        try:
            with accounts.acting_as(account):
                if request.access.privileged:
                    linux.raise_thread_file_capabilities()
                return work(request, _Job(path, account, names, call))
        except OSError as error:
            failed_at = error.filename
            is_other = isinstance(failed_at, str) and failed_at.startswith(path + "/")
            action = f"{verb} {path}" + (f" (at {failed_at})" if is_other else "")
            raise errors.from_os_error(error, action) from error
        except RecursionError as error:
            raise AgentError(
                errors.LIMIT_EXCEEDED, f"Cannot {verb} folders nested so deeply. Use a command."
            ) from error

    async def handle(request: Any, call: Call) -> Message | None:
        blocking = BlockingCall(call)
        return await blocking.run(lambda: as_user(request, blocking))

    return AsyncMethod(request_type, handle)


def _uploaded(
    request: _Part, job: _Job, at_end: Callable[[_Part], None] = lambda _: None
) -> Iterator[bytes | memoryview]:
    yield request.data
    while not request.last:
        payload = job.call.receive()
        if payload is None:
            raise AgentError(
                errors.INVALID_ARGUMENT,
                "The upload ended before its final message, which sets `last`. Send it again.",
            )
        if data := bulk.only_bytes(request.DATA_FIELD_NUMBER, payload):
            yield data
        else:
            request = type(request).FromString(payload)
            yield request.data
    at_end(request)


def _read_file(_: pb.ReadFileRequest, job: _Job) -> None:
    for data in content.read(job.path):
        job.call.send_bytes(pb.ReadFileResponse.DATA_FIELD_NUMBER, data)


def _write_file(request: pb.WriteFileRequest, job: _Job) -> pb.WriteFileResponse:
    if request.path.endswith("/"):
        raise AgentError(errors.INVALID_ARGUMENT, f"{request.path} names a folder, not a file.")

    def note_sync(final: pb.WriteFileRequest) -> None:
        upload.sync = final.sync or request.sync

    upload = writing.Upload(request, _uploaded(request, job, note_sync))
    writing.write(job.path, upload)
    return pb.WriteFileResponse(info=job.describe(job.path))


def _read_folder(_: pb.ReadFolderRequest, job: _Job) -> None:
    for data in archive.pack(job.path):
        job.call.send_bytes(pb.ReadFolderResponse.DATA_FIELD_NUMBER, data)


def _write_folder(request: pb.WriteFolderRequest, job: _Job) -> pb.WriteFolderResponse:
    archive.unpack(map(bytes, _uploaded(request, job)), job.path)
    return pb.WriteFolderResponse(info=job.describe(job.path))


def _list_files(request: pb.ListFilesRequest, job: _Job) -> pb.ListFilesResponse:
    batch: list[pb.FileInfo] = []
    size = 0
    for path, status in entries.walk(job.path, request.depth or 1, skip_forbidden=True):
        if size >= _BATCH_BYTES or len(batch) == wire.MAX_BATCH_ITEMS:
            job.call.send(pb.ListFilesResponse(entries=batch))
            batch, size = [], 0
        batch.append(metadata.describe(path, status, job.names))
        size += batch[-1].ByteSize()
    return pb.ListFilesResponse(entries=batch)


def _stat_file(_: pb.StatFileRequest, job: _Job) -> pb.StatFileResponse:
    try:
        return pb.StatFileResponse(info=job.describe(job.path))
    except NotADirectoryError:
        raise OSError(errno.ENOENT, "") from None


def _make_folder(_: pb.MakeFolderRequest, job: _Job) -> pb.MakeFolderResponse:
    existed = os.path.isdir(job.path)
    os.makedirs(job.path, exist_ok=True)
    durable.sync_path(job.path)
    return pb.MakeFolderResponse(info=job.describe(job.path), existed=existed)


def _change_file(request: pb.ChangeFileRequest, job: _Job) -> pb.ChangeFileResponse:
    uid = request.uid if request.HasField("uid") else -1
    gid = request.gid if request.HasField("gid") else -1
    # First, since it clears the set-id bits.
    if (uid, gid) != (-1, -1):
        os.chown(job.path, uid, gid)
    if request.HasField("mode"):
        os.chmod(job.path, request.mode)
    changed = os.path.realpath(job.path)
    durable.sync_path(changed if os.path.isdir(changed) else os.path.dirname(changed))
    return pb.ChangeFileResponse(info=job.describe(job.path))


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
            for change in watch.changes():
                job.call.send(job.report(request.describe, change))


def _create_watcher(
    watchers: Watchers, request: pb.CreateWatcherRequest, job: _Job
) -> pb.CreateWatcherResponse:
    watch = Watch(job.path, request.recursive)
    watcher_id = watchers.add(watch, partial(job.report, request.describe))
    return pb.CreateWatcherResponse(watcher_id=watcher_id)
