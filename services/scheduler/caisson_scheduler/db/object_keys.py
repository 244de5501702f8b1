"""Whose key each object is written under, and which objects an earlier release left plain."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.database import Connection


class PlainObject(NamedTuple):
    id: str
    # Whose key it is to be rewritten under, as `keys.loans.lending` takes it.
    tenant: str


async def assign_to_sandbox(connection: Connection, sandbox_id: str, ids: Sequence[str]) -> None:
    """For new objects. Those that the stored operation names as `revisions` are their volumes'."""
    await connection.execute(
        """WITH revision AS (
            SELECT operation -> 'revisions' ->> (mount ->> 'path') AS id, v.scope
            FROM sandboxes s, jsonb_array_elements(mounts) AS mount, volumes v
            WHERE s.id = $1 AND v.id = mount ->> 'volume_id')
        UPDATE objects o SET
            tenant = tenant_of(coalesce((SELECT scope FROM revision WHERE id = o.id), s.scope)),
            key_tenants = CASE WHEN o.id IN (SELECT id FROM revision) THEN '{}'
                ELSE s.key_tenants END,
            plain = EXISTS (SELECT FROM workers WHERE NOT encrypts
                AND id IN (s.worker_id, s.operation ->> 'previous_worker_id'))
        FROM sandboxes s WHERE s.id = $1 AND o.id = ANY($2)""",
        sandbox_id,
        ids,
    )


async def assign(connection: Connection, object_id: str, tenant: str, address: str) -> None:
    """For a new object that the worker at this address is about to write."""
    await connection.execute(
        """UPDATE objects SET tenant = $2, plain = coalesce((
            SELECT NOT encrypts FROM workers WHERE address = $3
            ORDER BY heartbeat_time DESC LIMIT 1), false)
        WHERE id = $1""",
        *(object_id, tenant, address),
    )


async def note_source(connection: Connection, object_id: str, source_id: str) -> None:
    """A template that is being built may come to name its source's chunks."""
    await connection.execute(
        """UPDATE objects
        SET key_tenants = distinct_names(key_tenants || tenants_to_read(ARRAY[$2]))
        WHERE id = $1""",
        object_id,
        source_id,
    )


async def forget_sources(connection: Connection, object_id: str) -> None:
    """A template that is stored names only its own key's chunks, and the shared key's."""
    await connection.execute("UPDATE objects SET key_tenants = '{}' WHERE id = $1", object_id)


async def tenant(connection: Connection, object_id: str) -> str | None:
    query = "SELECT coalesce(tenant, tenant_by_use(id)) FROM objects WHERE id = $1"
    found: str | None = await connection.fetchval(query, object_id)
    return found


async def is_plain(connection: Connection, object_id: str) -> bool:
    return bool(await connection.fetchval("SELECT plain FROM objects WHERE id = $1", object_id))


async def list_plain(connection: Connection, after: str, limit: int) -> list[PlainObject]:
    """In the order of their ids. One that nothing uses is left out, as it is about to go."""
    rows = await connection.fetch(
        """SELECT id, owner FROM objects, coalesce(tenant, tenant_by_use(id)) AS owner
        WHERE plain AND id > $1 AND owner IS NOT NULL ORDER BY id LIMIT $2""",
        after,
        limit,
    )
    return [PlainObject(*row) for row in rows]


async def count_plain(connection: Connection) -> int:
    return int(await connection.fetchval("SELECT count(*) FROM objects WHERE plain"))


async def not_known_plain(connection: Connection, ids: Sequence[str]) -> list[str]:
    """Those that are neither marked as plain nor about to be deleted."""
    rows = await connection.fetch(
        """SELECT unnest($1::text[]) AS id EXCEPT SELECT id FROM objects WHERE plain
        EXCEPT SELECT object_id FROM garbage ORDER BY id""",
        ids,
    )
    return [row[0] for row in rows]


async def tenants_to_read(connection: Connection, ids: Sequence[str]) -> dict[str, list[str]]:
    query = "SELECT id, distinct_names(tenants_to_read(ARRAY[id])) FROM objects WHERE id = ANY($1)"
    return {row[0]: row[1] for row in await connection.fetch(query, ids)}


async def mark_encrypted(connection: Connection, rewritten: PlainObject) -> None:
    """From now on workers refuse a version 1 manifest under its id."""
    query = "UPDATE objects SET plain = false, tenant = $2 WHERE id = $1"
    await connection.execute(query, *rewritten)
