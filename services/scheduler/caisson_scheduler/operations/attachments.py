"""Works out a new sandbox's mounts, and locks their volumes until it has been attached."""

from collections.abc import Sequence
from dataclasses import replace

from caisson_lib.database import Connection
from caisson_proto.api.v1.sandbox_pb2 import VolumeMount
from caisson_scheduler.db import RacedError, volumes
from caisson_scheduler.model import mounts
from caisson_scheduler.model.records import Mount, Sandbox


async def with_volumes(
    connection: Connection, draft: Sandbox, asked: Sequence[VolumeMount], scope: str
) -> Sandbox:
    """The draft has its snapshot's mounts, if it has a snapshot."""
    named = [await volumes.require(connection, m.volume, scope, [draft.scope]) for m in asked]
    ids = [*(volume.id for volume in named), *(mount.volume_id for mount in draft.mounts)]
    locked = await volumes.lock(connection, ids, scope)
    if any(volume.id not in locked for volume in named):
        raise RacedError
    held, extra = mounts.combine(
        [mounts.of_snapshot(mount, locked.get(mount.volume_id)) for mount in draft.mounts],
        [mounts.new_mount(m, locked[volume.id]) for m, volume in zip(asked, named, strict=True)],
        draft.under_way.cold,
    )
    mounts.check_layout((*held, *extra))
    for mount in extra:
        mounts.check_attachable(mount, locked[mount.volume_id])
    operation = replace(draft.under_way, extra_mounts=extra)
    return replace(draft, mounts=(*held, *extra), operation=operation)


async def of_forks(connection: Connection, parent: Sandbox) -> tuple[Mount, ...]:
    if not (parent.mounts and parent.under_way.fork_ids):
        return ()
    locked = await volumes.lock(connection, [mount.volume_id for mount in parent.mounts], "")
    return tuple(mounts.of_fork(mount, locked.get(mount.volume_id)) for mount in parent.mounts)
