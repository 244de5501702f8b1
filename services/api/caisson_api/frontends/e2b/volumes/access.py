"""Finds a sandbox through which to reach a volume, and stores what is written through it.

If a sandbox has the volume for writing, that one is used. Otherwise a keeper is started: a sandbox
with the volume, no network and no other purpose. Requests that overlap share it, and the last to
leave deletes it. A write ends only once the volume has been saved, and writes that overlap share
that too.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.model.labels import VOLUME_HELPER_LABEL
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.volume_pb2 import GetVolumeRequest, SaveVolumeRequest, Volume

_MOUNT = "/volume"
# A keeper ends by itself this long after its api has died.
_LEASE_SECONDS = 120
_PATIENCE_SECONDS = 45
_RETRY_SECONDS = 0.2


class Place(NamedTuple):
    sandbox_id: str
    folder: str
    # The volume's, from before any request came this way.
    rewinds: int

    def at(self, path: str) -> dict[str, Any]:
        """What every file request has. No path or link leads to the rest of the sandbox."""
        access = {"privileged": True, "root": self.folder}
        return {"sandbox_id": self.sandbox_id, "path": path, "access": access}


@dataclass
class _Keeper:
    sandbox_id: str
    # The volume's, from just before the keeper started.
    revision: str
    rewinds: int
    renewal: asyncio.Task[None]
    users: int = 0


@dataclass
class _Turns:
    """What this process's requests for one volume share. It lasts only as long as they do."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writer: _Keeper | None = None
    reader: _Keeper | None = None
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    # How many writes have ended, and how many of those the last save began after.
    written: int = 0
    saved: int = 0


_TURNS: WeakValueDictionary[str, _Turns] = WeakValueDictionary()


@asynccontextmanager
async def reach(relay: Relay, volume_id: str, writing: bool) -> AsyncIterator[Place]:
    turns = _TURNS.setdefault(volume_id, _Turns())
    way = await _wait_for_way(relay, turns, volume_id, writing)
    try:
        yield way if isinstance(way, Place) else Place(way.sandbox_id, _MOUNT, way.rewinds)
        if writing:
            await failpoint("api.volume.written")
            await _save(relay, turns, volume_id)
            await _check_kept(relay, volume_id, way.rewinds)
    except CaissonError as error:
        # To the SDKs a 404 would mean that the path is missing.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            raise E2bError(409, "The sandbox that had the volume has ended. Try again.") from None
        raise
    finally:
        if isinstance(way, _Keeper):
            await _leave(relay, turns, way)


async def _save(relay: Relay, turns: _Turns, volume_id: str) -> None:
    turns.written += 1
    number = turns.written
    async with turns.saving:
        if turns.saved < number:
            covered = turns.written
            await relay.ask(SaveVolumeRequest(name=volume_id))
            turns.saved = covered


async def _check_kept(relay: Relay, volume_id: str, rewinds: int) -> None:
    """A rollback or a delete may have come between a write and its save."""
    if (await relay.ask(GetVolumeRequest(name=volume_id))).volume.rewinds != rewinds:
        raise E2bError(
            409, "The sandbox that has the volume was rolled back or has ended. Try again."
        )


async def _wait_for_way(
    relay: Relay, turns: _Turns, volume_id: str, writing: bool
) -> Place | _Keeper:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        async with turns.lock:
            if way := turns.writer or await _find_way(relay, turns, volume_id, writing):
                if isinstance(way, _Keeper):
                    way.users += 1
                return way
        await asyncio.sleep(_RETRY_SECONDS)
    raise E2bError(
        409, "The volume is busy with other transfers, or another scope's sandbox. Try again."
    )


async def _find_way(
    relay: Relay, turns: _Turns, volume_id: str, writing: bool
) -> Place | _Keeper | None:
    """None while the volume is about to change hands."""
    volume: Volume = (await relay.ask(GetVolumeRequest(name=volume_id))).volume
    # Another volume could have taken a deleted one's id as its name.
    if volume.id != volume_id:
        raise E2bError(404, "The volume has been deleted.")
    if volume.writer_id and (place := await _in_writer(relay, volume)):
        return place
    if writing:
        turns.writer = None if volume.writer_id else await _start_keeper(relay, volume, True)
        return turns.writer
    # A reader keeps the revision that it first saw, so an earlier one may lack a write.
    if not turns.reader or turns.reader.revision != volume.revision:
        turns.reader = await _start_keeper(relay, volume, False)
    return turns.reader


async def _in_writer(relay: Relay, volume: Volume) -> Place | None:
    try:
        request = pb.GetSandboxRequest(sandbox_id=volume.writer_id)
        holder: pb.Sandbox = (await relay.ask(request)).sandbox
    except CaissonError as error:
        # It failed to start, or it is outside the caller's scope.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            return None
        raise
    passing = (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_DELETED)
    if VOLUME_HELPER_LABEL in holder.labels or holder.state in passing:
        return None
    mounts = (mount for mount in holder.volumes if not (mount.private_copy or mount.read_only))
    folders = [mount.path for mount in mounts if mount.volume == volume.name]
    if len(folders) > 1:
        raise E2bError(409, f"Sandbox {holder.id} has two volumes of this name. Kill it first.")
    return Place(holder.id, folders[0], volume.rewinds)


async def _start_keeper(relay: Relay, volume: Volume, writable: bool) -> _Keeper | None:
    create = pb.CreateSandboxRequest(
        scope=volume.scope,
        labels={VOLUME_HELPER_LABEL: volume.id},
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
    renewal = asyncio.create_task(_renew(relay, sandbox_id))
    return _Keeper(sandbox_id, volume.revision, volume.rewinds, renewal)


async def _renew(relay: Relay, sandbox_id: str) -> None:
    while True:
        await asyncio.sleep(_LEASE_SECONDS / 4)
        with suppress(CaissonError):
            await relay.ask(pb.RenewLeaseRequest(sandbox_id=sandbox_id, seconds=_LEASE_SECONDS))


async def _leave(relay: Relay, turns: _Turns, keeper: _Keeper) -> None:
    async with turns.lock:
        keeper.users -= 1
        if not keeper.users:
            if turns.writer is keeper:
                turns.writer = None
            if turns.reader is keeper:
                turns.reader = None
            keeper.renewal.cancel()
            # What was acknowledged is stored already, and the lease ends a keeper that stays.
            with suppress(CaissonError):
                await relay.ask(pb.DeleteSandboxRequest(sandbox_id=keeper.sandbox_id))
