"""Volume records, and the sandboxes that have them attached."""

from collections.abc import Sequence

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.db import RacedError, lookup
from caisson_scheduler.model.mounts import Mount, Volume, written
from caisson_scheduler.model.paging import Page

_SELECT = """SELECT v.*,
    coalesce((SELECT sandbox_id FROM attachments WHERE volume_id = v.id AND NOT read_only), '')
        AS writer_id,
    ARRAY(SELECT sandbox_id FROM attachments WHERE volume_id = v.id AND read_only ORDER BY 1)
        AS reader_ids
    FROM volumes v"""


async def check_name_free(connection: Connection, scope: str, name: str) -> None:
    query = "SELECT true FROM volumes WHERE name = $1 AND scope = $2"
    if await connection.fetchval(query, name, scope):
        raise CaissonError(
            Reason.ALREADY_EXISTS,
            f"There is already a volume named {name!r}. Use it, or choose another name.",
        )


async def insert(
    connection: Connection, volume_id: str, scope: str, name: str, size_mib: int, revision_id: str
) -> None:
    if not await connection.fetchval(
        """INSERT INTO volumes (id, scope, name, size_mib, revision_id)
        SELECT $1, $2, $3, $4, id FROM objects WHERE id = $5
        ON CONFLICT DO NOTHING RETURNING true""",
        volume_id,
        scope,
        name,
        size_mib,
        revision_id,
    ):
        raise RacedError


async def require(
    connection: Connection, name: str, visible: str, nearest: Sequence[str] = ()
) -> Volume:
    if row := await lookup.find(connection, "volume", _SELECT, name, visible, nearest):
        return Volume(**row)
    raise CaissonError(
        Reason.NOT_FOUND,
        f"There is no volume {name[:128]!r}. Make one with `caisson volume create`.",
    )


async def lock(connection: Connection, ids: Sequence[str], visible: str) -> dict[str, Volume]:
    """Keeps volumes and their attachments as they are until the transaction ends."""
    await connection.execute("SELECT FROM volumes WHERE id = ANY($1) ORDER BY id FOR UPDATE", ids)
    # A statement of its own, to see what was committed during the wait for the lock.
    query = f"{_SELECT} WHERE id = ANY($1) AND in_scope(scope, $2)"
    return {row["id"]: Volume(**row) for row in await connection.fetch(query, ids, visible)}


async def attach(connection: Connection, sandbox_id: str, mounts: Sequence[Mount]) -> None:
    for mount in sorted(mounts, key=lambda mount: mount.volume_id):
        if not mount.private_copy:
            await connection.execute(
                "INSERT INTO attachments VALUES ($1, $2, $3, $4)",
                sandbox_id,
                mount.volume_id,
                mount.read_only,
                mount.revision_id if mount.read_only else None,
            )


async def detach(connection: Connection, sandbox_id: str) -> None:
    await connection.execute("DELETE FROM attachments WHERE sandbox_id = $1", sandbox_id)


async def set_revisions(connection: Connection, mounts: Sequence[Mount]) -> None:
    for mount in sorted(written(mounts), key=lambda mount: mount.volume_id):
        await connection.execute(
            "UPDATE volumes SET revision_id = $2 WHERE id = $1 AND revision_id <> $2",
            mount.volume_id,
            mount.revision_id,
        )


async def note_rewind(connection: Connection, mounts: Sequence[Mount]) -> None:
    for mount in sorted(written(mounts), key=lambda mount: mount.volume_id):
        query = "UPDATE volumes SET rewinds = rewinds + 1 WHERE id = $1"
        await connection.execute(query, mount.volume_id)


async def page(connection: Connection, scope: str, wanted: Page) -> list[Volume]:
    rows = await connection.fetch(
        f"{_SELECT} WHERE position < $1 AND in_scope(scope, $2) ORDER BY position DESC LIMIT $3",
        wanted.before,
        scope,
        wanted.limit,
    )
    return [Volume(**row) for row in rows]


async def delete(connection: Connection, volume_id: str) -> None:
    await connection.execute("DELETE FROM volumes WHERE id = $1", volume_id)
