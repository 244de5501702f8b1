"""Builds and their logs."""

import uuid
from collections.abc import Sequence

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_proto.api.v1.build_pb2 import Build, BuildState
from caisson_scheduler.model.ids import is_name
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.shape import Shape

_SELECT = "SELECT b.*, name, scope FROM builds b JOIN templates t ON t.id = template_id"
_LINES_AT_ONCE = 200


def _parse(row: asyncpg.Record) -> Build:
    return Build(
        id=row["id"],
        template_id=row["template_id"],
        template=row["name"],
        scope=row["scope"],
        state=BuildState.Value(f"BUILD_STATE_{row['state'].upper()}"),
        tags=row["tags"],
        shape=Shape(row["cpus"], row["memory_mib"], row["disk_mib"]).to_proto(),
        error=row["error"],
        failed_step=row["failed_step"],
        create_time=row["create_time"],
        end_time=row["end_time"],
    )


async def insert(
    connection: Connection, template_id: str, tags: Sequence[str], shared: bool | None, shape: Shape
) -> str:
    build_id = str(uuid.uuid4())
    await connection.execute(
        """INSERT INTO builds (id, template_id, tags, shared, cpus, memory_mib, disk_mib)
        VALUES ($1, $2, $3, $4, $5, $6, $7)""",
        *(build_id, template_id, tags, shared, *shape),
    )
    return build_id


async def require(connection: Connection, build_id: str, scope: str) -> Build:
    query = f"{_SELECT} WHERE b.id = $1 AND in_scope(scope, $2)"
    if is_name(build_id) and (row := await connection.fetchrow(query, build_id, scope)):
        return _parse(row)
    raise CaissonError(
        Reason.NOT_FOUND,
        f"There is no build {build_id[:64]!r}. `caisson template builds` shows those that exist.",
    )


async def page(
    connection: Connection, scope: str, template_id: str, wanted: Page
) -> tuple[Sequence[Build], str]:
    rows = await connection.fetch(
        f"""{_SELECT} WHERE position < $1 AND in_scope(scope, $2) AND $3 IN ('', template_id)
        ORDER BY position DESC LIMIT $4""",
        *(wanted.before, scope, template_id, wanted.limit),
    )
    return wanted.cut([(row["position"], _parse(row)) for row in rows])


async def begin(connection: Connection, build_id: str, object_id: str, owner: int) -> bool:
    """False if it is no longer waiting. Call it in a transaction."""
    query = "SELECT true FROM builds WHERE id = $1 AND state = 'waiting' FOR UPDATE"
    if not await connection.fetchval(query, build_id):
        return False
    await connection.execute("INSERT INTO objects (id) VALUES ($1)", object_id)
    await connection.execute(
        "UPDATE builds SET state = 'building', object_id = $2, owner = $3 WHERE id = $1",
        *(build_id, object_id, owner),
    )
    return True


async def is_building(connection: Connection, build_id: str) -> bool:
    query = "SELECT state = 'building' FROM builds WHERE id = $1"
    return bool(await connection.fetchval(query, build_id))


async def scope_of_running(connection: Connection, object_id: str) -> str:
    query = f"{_SELECT} WHERE object_id = $1 AND state = 'building'"
    if is_name(object_id) and (row := await connection.fetchrow(query, object_id)):
        return str(row["scope"])
    raise CaissonError(Reason.NOT_FOUND, "The build has ended.")


async def succeed(connection: Connection, build_id: str) -> bool:
    """False if it was cancelled meanwhile. Hold its template's row."""
    return bool(
        await connection.fetchval(
            """WITH b AS (
                UPDATE builds SET state = 'ready', end_time = now()
                WHERE id = $1 AND state = 'building' RETURNING *)
            UPDATE templates t SET shared = coalesce(b.shared, t.shared) FROM b
            WHERE t.id = b.template_id RETURNING true""",
            build_id,
        )
    )


async def fail(connection: Connection, build_id: str, error: str, step: str = "") -> None:
    """Does nothing to a build that has ended."""
    await connection.execute(
        """UPDATE builds SET
            state = 'failed', end_time = now(), object_id = NULL, error = $2, failed_step = $3
        WHERE id = $1 AND end_time IS NULL""",
        *(build_id, error.replace("\0", "?"), step),
    )


async def own_or_orphaned(connection: Connection, own: int) -> list[str]:
    """Those of dead schedulers, and all of this one's."""
    query = "SELECT id FROM builds WHERE owner IS NOT NULL AND (owner = $1 OR has_died(owner))"
    return [row["id"] for row in await connection.fetch(query, own)]


async def disown(connection: Connection, build_id: str) -> None:
    await connection.execute("UPDATE builds SET owner = NULL WHERE id = $1", build_id)


async def append(connection: Connection, build_id: str, lines: Sequence[bytes]) -> None:
    """A build has one writer. Lines for one that has ended, or is gone, are dropped."""
    await connection.execute(
        """WITH b AS (SELECT id FROM builds WHERE id = $1 AND end_time IS NULL FOR SHARE)
        INSERT INTO build_lines SELECT b.id, place + (
            SELECT coalesce(max(number), -1) FROM build_lines WHERE build_id = $1), line
        FROM b, unnest($2::bytea[]) WITH ORDINALITY AS new (line, place)""",
        build_id,
        lines,
    )


async def lines(connection: Connection, build_id: str, offset: int) -> list[bytes]:
    rows = await connection.fetch(
        """SELECT line FROM build_lines WHERE build_id = $1 AND number >= $2::bigint
        ORDER BY number LIMIT $3""",
        *(build_id, offset, _LINES_AT_ONCE),
    )
    return [row["line"] for row in rows]


async def prune(connection: Connection, seconds: float) -> None:
    await connection.execute(
        """UPDATE builds SET state = 'failed', end_time = now(), error = 'It was never started.'
        WHERE state = 'waiting' AND create_time < now() - interval '1 day'"""
    )
    await connection.execute(
        """DELETE FROM builds WHERE object_id IS NULL AND owner IS NULL
            AND end_time < now() - make_interval(secs => $1)""",
        seconds,
    )
