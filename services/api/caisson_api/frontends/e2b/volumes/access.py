"""Finds a sandbox through which to reach a volume, and stores what is written through it.

If a sandbox has the volume for writing, that one is used. Otherwise a helper sandbox is started,
with the volume, no network and no other purpose. Requests that overlap share it, and the last to
end deletes it. A write ends only once the volume has been saved, and writes that overlap share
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
from caisson_api.routing.locations import WAIT_SECONDS
from caisson_api.routing.router import Router
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.model.labels import VOLUME_HELPER_LABEL
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.volume_pb2 import GetVolumeRequest, SaveVolumeRequest, Volume

_MOUNT = "/volume"
# A helper ends by itself this long after its api has died.
_LEASE_SECONDS = 120
_TIMEOUT_SECONDS = 45
_RETRY_SECONDS = 0.2


class Mounted(NamedTuple):
    sandbox_id: str
    folder: str
    # The volume's, from before any request came this way.
    rewinds: int

    def at(self, path: str) -> dict[str, Any]:
        """What every file request has. No path or link leads to the rest of the sandbox."""
        access = {"privileged": True, "root": self.folder}
        return {"sandbox_id": self.sandbox_id, "path": path, "access": access}


@dataclass
class _Helper:
    sandbox_id: str
    # The volume's, from just before the helper started.
    revision: str
    rewinds: int
    renewal: asyncio.Task[None]
    users: int = 0


@dataclass
class _VolumeState:
    """What this process's requests for one volume share. It lasts only as long as they do."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writer: _Helper | None = None
    reader: _Helper | None = None
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    # How many writes have ended, and how many of those the last save began after.
    written: int = 0
    saved: int = 0


_STATES: WeakValueDictionary[str, _VolumeState] = WeakValueDictionary()


@asynccontextmanager
async def mounted(router: Router, volume_id: str, writing: bool) -> AsyncIterator[Mounted]:
    state = _STATES.setdefault(volume_id, _VolumeState())
    found = await _acquire(router, state, volume_id, writing)
    try:
        folder = found.folder if isinstance(found, Mounted) else _MOUNT
        yield Mounted(found.sandbox_id, folder, found.rewinds)
        if writing:
            await failpoint("api.volume.written")
            await _save(router, state, volume_id)
            await _check_kept(router, volume_id, found.rewinds)
    except CaissonError as error:
        # To the SDKs a 404 would mean that the path is missing.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            raise E2bError(409, "The sandbox that had the volume has ended. Try again.") from None
        raise
    finally:
        if isinstance(found, _Helper):
            await _release(router, state, found)


async def _save(router: Router, state: _VolumeState, volume_id: str) -> None:
    state.written += 1
    number = state.written
    async with state.saving:
        if state.saved < number:
            covered = state.written
            await router.unary(SaveVolumeRequest(name=volume_id))
            state.saved = covered


async def _check_kept(router: Router, volume_id: str, rewinds: int) -> None:
    """A rollback or a delete may have come between a write and its save."""
    if (await router.unary(GetVolumeRequest(name=volume_id))).volume.rewinds != rewinds:
        raise E2bError(
            409, "The sandbox that has the volume was rolled back or has ended. Try again."
        )


async def _acquire(
    router: Router, state: _VolumeState, volume_id: str, writing: bool
) -> Mounted | _Helper:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        async with state.lock:
            if found := state.writer or await _try_acquire(router, state, volume_id, writing):
                if isinstance(found, _Helper):
                    found.users += 1
                return found
        await asyncio.sleep(_RETRY_SECONDS)
    raise E2bError(
        409, "The volume is busy with other transfers, or another scope's sandbox. Try again."
    )


async def _try_acquire(
    router: Router, state: _VolumeState, volume_id: str, writing: bool
) -> Mounted | _Helper | None:
    """None while the volume is about to get another writer."""
    volume: Volume = (await router.unary(GetVolumeRequest(name=volume_id))).volume
    # Another volume could have taken a deleted one's id as its name.
    if volume.id != volume_id:
        raise E2bError(404, "The volume has been deleted.")
    if volume.writer_id and (mount := await _in_writer(router, volume)):
        return mount
    if writing:
        state.writer = None if volume.writer_id else await _start_helper(router, volume, True)
        return state.writer
    # A reader keeps the revision that it first saw, so an earlier one may lack a write.
    if not state.reader or state.reader.revision != volume.revision:
        state.reader = await _start_helper(router, volume, False)
    return state.reader


async def _in_writer(router: Router, volume: Volume) -> Mounted | None:
    try:
        request = pb.GetSandboxRequest(sandbox_id=volume.writer_id)
        writer: pb.Sandbox = (await router.unary(request)).sandbox
    except CaissonError as error:
        # It failed to start, or it is outside the caller's scope.
        if error.reason == Reason.SANDBOX_NOT_FOUND:
            return None
        raise
    transient = (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_DELETED)
    if VOLUME_HELPER_LABEL in writer.labels or writer.state in transient:
        return None
    mounts = (mount for mount in writer.volumes if not (mount.private_copy or mount.read_only))
    folders = [mount.path for mount in mounts if mount.volume == volume.name]
    if len(folders) > 1:
        raise E2bError(409, f"Sandbox {writer.id} has two volumes of this name. Kill it first.")
    return Mounted(writer.id, folders[0], volume.rewinds)


async def _start_helper(router: Router, volume: Volume, writable: bool) -> _Helper | None:
    create = pb.CreateSandboxRequest(
        scope=volume.scope,
        labels={VOLUME_HELPER_LABEL: volume.id},
        lease_seconds=_LEASE_SECONDS,
        timers=pb.Timers(checkpoint_seconds=0),
        volumes=[pb.VolumeMount(volume=volume.id, path=_MOUNT, read_only=not writable)],
        wait_seconds=WAIT_SECONDS.get(),
    )
    try:
        sandbox_id = (await router.unary(create)).sandbox.id
    except CaissonError as error:
        # Another sandbox came first.
        if error.reason == Reason.WRONG_STATE:
            return None
        raise
    renewal = asyncio.create_task(_renew(router, sandbox_id))
    return _Helper(sandbox_id, volume.revision, volume.rewinds, renewal)


async def _renew(router: Router, sandbox_id: str) -> None:
    while True:
        await asyncio.sleep(_LEASE_SECONDS / 4)
        with suppress(CaissonError):
            await router.unary(pb.RenewLeaseRequest(sandbox_id=sandbox_id, seconds=_LEASE_SECONDS))


async def _release(router: Router, state: _VolumeState, helper: _Helper) -> None:
    async with state.lock:
        helper.users -= 1
        if not helper.users:
            if state.writer is helper:
                state.writer = None
            if state.reader is helper:
                state.reader = None
            helper.renewal.cancel()
            # What was acknowledged is stored already, and the lease ends a helper that stays.
            with suppress(CaissonError):
                await router.unary(pb.DeleteSandboxRequest(sandbox_id=helper.sandbox_id))
