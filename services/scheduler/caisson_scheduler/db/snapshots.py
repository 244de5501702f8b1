"""Snapshot records. Several can share one object in the store."""

import json
from collections.abc import Sequence

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.db import lookup
from caisson_scheduler.db.sandboxes import MOUNTS
from caisson_scheduler.model.checkpoints import SALVAGE_SECONDS, SALVAGES_KEPT
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.records import Sandbox, Snapshot
from caisson_scheduler.model.shape import Shape

_PLAIN_FIELDS = ("id", "name", "scope", "sandbox_id", "template", "stored_bytes", "position")
_SELECT = "SELECT s.*, o.stored_bytes FROM snapshots s JOIN objects o ON o.id = s.image_id"


def _parse(row: asyncpg.Record) -> Snapshot:
    return Snapshot(
        **{name: row[name] for name in _PLAIN_FIELDS},
        shape=Shape(row["cpus"], row["memory_mib"], row["disk_mib"]),
        env=json.loads(row["env"]),
        placeholders=json.loads(row["placeholders"]),
        mounts=MOUNTS.validate_json(row["mounts"]),
        object_id=row["image_id"],
        create_time=row["create_time"],
        end_time=row["end_time"],
        salvaged=row["salvaged"],
    )


def _taken(name: str) -> CaissonError:
    return CaissonError(
        Reason.ALREADY_EXISTS,
        f"There is already a snapshot named {name!r}. Delete it, or choose another name.",
    )


async def check_name_free(connection: Connection, scope: str, name: str) -> None:
    query = "SELECT true FROM snapshots WHERE name = $1 AND name <> '' AND scope = $2"
    if await connection.fetchval(query, name, scope):
        raise _taken(name)


async def release_name(connection: Connection, scope: str, name: str) -> None:
    query = "UPDATE snapshots SET name = '' WHERE name = $1 AND name <> '' AND scope = $2"
    await connection.execute(query, name, scope)


async def insert(
    connection: Connection,
    sandbox: Sandbox,
    id: str,
    name: str,
    object_id: str,
    temporary: bool,
    lifetime_seconds: int,
    salvaged: bool = False,
) -> None:
    try:
        await connection.execute(
            """INSERT INTO snapshots (id, name, image_id, placeholders, ends_with_sandbox,
                end_time, salvaged,
                scope, sandbox_id, template, cpus, memory_mib, disk_mib, env, mounts)
            SELECT $2, $3, $4, $5, $6, now() + nullif($7::bigint, 0) * interval '1 s', $8,
                scope, id, template, cpus, memory_mib, disk_mib, env, mounts
            FROM sandboxes WHERE id = $1""",
            sandbox.id,
            id,
            name,
            object_id,
            json.dumps(dict(sandbox.grant.placeholders)),
            temporary,
            lifetime_seconds,
            salvaged,
        )
    except asyncpg.UniqueViolationError:
        raise _taken(name) from None


async def insert_salvage(connection: Connection, sandbox: Sandbox, id: str, object_id: str) -> None:
    """Records a lost VM's disks, in place of the oldest such if the sandbox has too many."""
    await insert(connection, sandbox, id, "", object_id, True, SALVAGE_SECONDS, salvaged=True)
    await connection.execute(
        """DELETE FROM snapshots WHERE id IN (
            SELECT id FROM snapshots WHERE sandbox_id = $1 AND salvaged
            ORDER BY position DESC OFFSET $2)""",
        sandbox.id,
        SALVAGES_KEPT,
    )


async def find(
    connection: Connection, name: str, visible: str, nearest: Sequence[str] = ()
) -> Snapshot | None:
    row = await lookup.find(connection, "snapshot", _SELECT, name, visible, nearest)
    return _parse(row) if row else None


async def require(
    connection: Connection, name: str, visible: str, nearest: Sequence[str] = ()
) -> Snapshot:
    if snapshot := await find(connection, name, visible, nearest):
        return snapshot
    raise CaissonError(
        Reason.NOT_FOUND, f"There is no snapshot {name[:128]!r}. List the snapshots to see which."
    )


async def page(
    connection: Connection, scope: str, sandbox_id: str, name: str, wanted: Page
) -> list[Snapshot]:
    whose = "sandbox_id = $4" if sandbox_id else "$4 = ''"
    rows = await connection.fetch(
        f"""{_SELECT} WHERE position < $1 AND in_scope(scope, $2) AND {whose}
            AND $5 IN ('', name, s.id)
        ORDER BY position DESC LIMIT $3""",
        wanted.before,
        scope,
        wanted.limit,
        sandbox_id,
        name,
    )
    return [_parse(row) for row in rows]


async def delete(connection: Connection, snapshot_id: str) -> None:
    await connection.execute("DELETE FROM snapshots WHERE id = $1", snapshot_id)


async def delete_ended(connection: Connection) -> None:
    """Deletes the snapshots that have expired, and the temporary ones whose sandboxes are gone."""
    await connection.execute("DELETE FROM snapshots WHERE end_time <= now()")
    await connection.execute(
        """DELETE FROM snapshots s WHERE ends_with_sandbox AND NOT EXISTS (
            SELECT FROM sandboxes WHERE id = s.sandbox_id AND state <> 'deleted')"""
    )
