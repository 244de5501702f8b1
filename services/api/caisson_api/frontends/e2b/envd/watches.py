"""The watches of filesystem.Filesystem: streamed, or kept by the guest and polled."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from caisson_api.frontends.e2b.envd.connect import Call, ConnectError, Document, Message, Service
from caisson_api.frontends.e2b.envd.entries import entry
from caisson_api.frontends.e2b.envd.failures import as_envd
from caisson_proto.api.v1 import file_pb2 as pb

service = Service("filesystem.Filesystem")

_TYPES = {
    pb.FILE_CHANGE_CREATED: "EVENT_TYPE_CREATE",
    pb.FILE_CHANGE_WRITTEN: "EVENT_TYPE_WRITE",
    pb.FILE_CHANGE_REMOVED: "EVENT_TYPE_REMOVE",
    pb.FILE_CHANGE_RENAMED: "EVENT_TYPE_RENAME",
    pb.FILE_CHANGE_ATTRIBUTES: "EVENT_TYPE_CHMOD",
}
# Enough for all that a guest's kernel queues. Anything later is left for the next poll.
_MAX_BATCHES = 24


class Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    # It lifts a refusal that Caisson does not make: volumes are local disks.
    allow_network_mounts: bool = False

    def native(self, call: Call) -> dict[str, Any]:
        options = {"recursive": self.recursive, "describe": self.include_entry}
        return call.sandbox.at(self.path) | options


class Watcher(Message):
    watcher_id: str

    def native(self, call: Call) -> dict[str, Any]:
        return {"sandbox_id": call.sandbox.id, "watcher_id": self.watcher_id}


def _event(change: pb.WatchFilesResponse) -> Document:
    if change.change not in _TYPES:
        raise ConnectError(
            "internal", "Changes came faster than they were read, and some were lost."
        )
    event: Document = {"name": change.path or ".", "type": _TYPES[change.change]}
    return event | {"entry": entry(change.info)} if change.HasField("info") else event


@service.server_stream("WatchDir", Watch, {"keepalive": {}})
async def _watch_dir(call: Call, request: Watch) -> AsyncGenerator[Document, None]:
    watch = pb.WatchFilesRequest(**request.native(call))
    with as_envd("watch"):
        async with aclosing(call.router.server_stream(watch)) as changes:
            async for change in changes:
                yield {"filesystem": _event(change)} if change.change else {"start": {}}


@service.unary("CreateWatcher", Watch)
async def _create(call: Call, request: Watch) -> Document:
    with as_envd("watch"):
        made = await call.router.unary(pb.CreateWatcherRequest(**request.native(call)))
    return {"watcherId": made.watcher_id}


@service.unary("GetWatcherEvents", Watcher)
async def _poll(call: Call, request: Watcher) -> Document:
    events: list[Document] = []
    for _ in range(_MAX_BATCHES):
        batch = await call.router.unary(pb.PollWatcherRequest(**request.native(call)))
        events += map(_event, batch.changes)
        if not batch.more:
            break
    return {"events": events}


@service.unary("RemoveWatcher", Watcher)
async def _remove(call: Call, request: Watcher) -> Document:
    await call.router.unary(pb.DeleteWatcherRequest(**request.native(call)))
    return {}
