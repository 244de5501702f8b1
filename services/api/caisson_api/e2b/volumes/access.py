"""Finds a sandbox through which to reach a volume.

A volume has one writer or many readers. If a sandbox has it for writing, that one is used.
Otherwise a keeper is started: a sandbox with the volume, no network and no other purpose. Requests
that overlap share it, and the last to leave deletes it, which saves and frees the volume.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from caisson_api.core.relay import Relay
from caisson_api.e2b.errors import E2bError
from caisson_lib.errors import CaissonError, Reason
from caisson_lib.labels import KEEPER_LABEL
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.volume_pb2 import GetVolumeRequest, Volume

_MOUNT = "/volume"
# A keeper ends by itself this long after its api has died.
_LEASE_SECONDS = 120
_PATIENCE_SECONDS = 45
_RETRY_SECONDS = 0.2


class Place(NamedTuple):
    sandbox_id: str
    folder: str

    def at(self, path: str) -> dict[str, Any]:
        """What every file request has. No path or link leads to the rest of the sandbox."""
        access = {"privileged": True, "root": self.folder}
        return {"sandbox_id": self.sandbox_id, "path": path, "access": access}


@dataclass
class _Keeper:
    sandbox_id: str
    writable: bool
    renewal: asyncio.Task[None]
    users: int = 0


@dataclass
class _Turns:
    """What this process's requests for one volume share. It lasts only as long as they do."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    keeper: _Keeper | None = None


_TURNS: WeakValueDictionary[str, _Turns] = WeakValueDictionary()


@asynccontextmanager
async def reach(relay: Relay, volume_id: str, writing: bool) -> AsyncIterator[Place]:
    turns = _TURNS.setdefault(volume_id, _Turns())
    way = await _wait_for_way(relay, turns, volume_id, writing)
    try:
        if isinstance(way, Place):
            yield way
            return
        try:
            yield Place(way.sandbox_id, _MOUNT)
        finally:
            await _leave(relay, turns, way)
    except CaissonError as error:
        # To the SDKs a 404 would mean that the path is missing.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            raise E2bError(409, "The sandbox that had the volume has ended. Try again.") from None
        raise


async def _wait_for_way(
    relay: Relay, turns: _Turns, volume_id: str, writing: bool
) -> Place | _Keeper:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        async with turns.lock:
            way = turns.keeper or await _find_way(relay, volume_id, writing)
            if isinstance(way, Place):
                return way
            turns.keeper = way
            if way and (way.writable or not writing):
                way.users += 1
                return way
        await asyncio.sleep(_RETRY_SECONDS)
    raise E2bError(
        409, "The volume is busy with other transfers, or another scope's sandbox. Try again."
    )


async def _find_way(relay: Relay, volume_id: str, writing: bool) -> Place | _Keeper | None:
    """None while the volume is about to change hands."""
    volume: Volume = (await relay.ask(GetVolumeRequest(name=volume_id))).volume
    # Another volume could have taken a deleted one's id as its name.
    if volume.id != volume_id:
        raise E2bError(404, "The volume has been deleted.")
    holder_id = volume.writer_id or (writing and next(iter(volume.reader_ids), ""))
    if not holder_id:
        return await _start_keeper(relay, volume, writing)
    try:
        holder: pb.Sandbox = (await relay.ask(pb.GetSandboxRequest(sandbox_id=holder_id))).sandbox
    except CaissonError as error:
        # It failed to start, or it is outside the caller's scope.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            return None
        raise
    passing = (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_DELETED)
    if KEEPER_LABEL in holder.labels or holder.state in passing:
        return None
    if not volume.writer_id:
        raise E2bError(
            409,
            f"Sandbox {holder.id} has the volume read-only, and a volume has one writer or many "
            "readers. Kill that sandbox first.",
        )
    folders = [mount.path for mount in holder.volumes if mount.volume == volume.name]
    if len(folders) > 1:
        raise E2bError(409, f"Sandbox {holder.id} has two volumes of this name. Kill it first.")
    return Place(holder.id, folders[0])


async def _start_keeper(relay: Relay, volume: Volume, writable: bool) -> _Keeper | None:
    create = pb.CreateSandboxRequest(
        scope=volume.scope,
        labels={KEEPER_LABEL: volume.id},
        lease_seconds=_LEASE_SECONDS,
        volumes=[pb.VolumeMount(volume=volume.id, path=_MOUNT, read_only=not writable)],
    )
    try:
        sandbox_id = (await relay.ask(create)).sandbox.id
    except CaissonError as error:
        # Another sandbox came first.
        if error.reason == Reason.WRONG_STATE:
            return None
        raise
    return _Keeper(sandbox_id, writable, asyncio.create_task(_renew(relay, sandbox_id)))


async def _renew(relay: Relay, sandbox_id: str) -> None:
    while True:
        await asyncio.sleep(_LEASE_SECONDS / 4)
        with suppress(CaissonError):
            await relay.ask(pb.RenewLeaseRequest(sandbox_id=sandbox_id, seconds=_LEASE_SECONDS))


async def _leave(relay: Relay, turns: _Turns, keeper: _Keeper) -> None:
    async with turns.lock:
        keeper.users -= 1
        if not keeper.users:
            turns.keeper = None
            keeper.renewal.cancel()
            await relay.ask(pb.DeleteSandboxRequest(sandbox_id=keeper.sandbox_id))
