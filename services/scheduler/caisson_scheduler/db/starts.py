"""The images that a sandbox can go back to without a snapshot."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_scheduler.db.sandboxes import MOUNTS
from caisson_scheduler.model.records import Mount, Sandbox


class Start(NamedTuple):
    image_id: str
    mounts: tuple[Mount, ...]
    placeholders: Mapping[str, str]
    cold: bool = False


async def insert(connection: Connection, sandbox: Sandbox) -> None:
    """Records the image that the sandbox's operation has made it from."""
    operation = sandbox.under_way
    held = tuple(mount for mount in sandbox.mounts if mount not in operation.extra_mounts)
    await connection.execute(
        "INSERT INTO starts VALUES ($1, $2, $3, $4, $5)",
        sandbox.id,
        sandbox.image_id,
        MOUNTS.dump_json(held).decode(),
        json.dumps(dict(operation.placeholders)),
        operation.cold,
    )


async def first(connection: Connection, sandbox: Sandbox) -> Start | None:
    """The fork or snapshot that it was made from."""
    query = "SELECT image_id, mounts, placeholders, cold FROM starts WHERE sandbox_id = $1"
    if row := await connection.fetchrow(query, sandbox.id):
        image_id, mounts, placeholders, cold = row
        return Start(image_id, MOUNTS.validate_json(mounts), json.loads(placeholders), cold)
    return None


async def latest(connection: Connection, sandbox: Sandbox) -> Start | None:
    """The suspension, fork or snapshot that it last started from."""
    start = await first(connection, sandbox)
    if not sandbox.image_id or (start and start.image_id == sandbox.image_id):
        return start
    mounts = await connection.fetchval("SELECT mounts FROM objects WHERE id = $1", sandbox.image_id)
    return Start(sandbox.image_id, MOUNTS.validate_json(mounts), {})
