"""What a sandbox can be rolled back to without a snapshot. The table is `starts`."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_scheduler.db.sandboxes import MOUNTS
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox


class RestorePoint(NamedTuple):
    object_id: str
    mounts: tuple[Mount, ...]
    placeholders: Mapping[str, str]
    cold: bool = False


async def insert(connection: Connection, sandbox_id: str, point: RestorePoint) -> None:
    mounts = MOUNTS.dump_json(point.mounts).decode()
    placeholders = json.dumps(dict(point.placeholders))
    query = "INSERT INTO starts VALUES ($1, $2, $3, $4, $5)"
    await connection.execute(query, sandbox_id, point.object_id, mounts, placeholders, point.cold)


async def first(connection: Connection, sandbox: Sandbox) -> RestorePoint | None:
    """The fork or snapshot that it was made from."""
    query = "SELECT image_id, mounts, placeholders, cold FROM starts WHERE sandbox_id = $1"
    if row := await connection.fetchrow(query, sandbox.id):
        object_id, mounts, placeholders, cold = row
        return RestorePoint(object_id, MOUNTS.validate_json(mounts), json.loads(placeholders), cold)
    return None


async def latest(connection: Connection, sandbox: Sandbox) -> RestorePoint | None:
    """Its checkpoint, or else the suspension, fork or snapshot that it last started from."""
    if checkpoint := sandbox.checkpoint:
        return RestorePoint(checkpoint.object_id, checkpoint.mounts, {}, checkpoint.cold)
    start = await first(connection, sandbox)
    if not sandbox.object_id or (start and start.object_id == sandbox.object_id):
        return start
    query = "SELECT mounts FROM objects WHERE id = $1"
    mounts = await connection.fetchval(query, sandbox.object_id)
    return RestorePoint(sandbox.object_id, MOUNTS.validate_json(mounts), {})
