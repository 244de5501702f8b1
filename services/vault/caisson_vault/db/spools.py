"""How much of each gateway's spool is in the log. `audit.append` writes it with the records."""

from collections.abc import Collection

from caisson_lib.database import Connection
from caisson_vault.model.usage_limiter import SpoolKey

# A gateway empties its spools in order, so only a late copy of a call can name an old one.
_KEPT = 16


async def delivered(connection: Connection, keys: Collection[SpoolKey]) -> dict[SpoolKey, int]:
    rows = await connection.fetch(
        """
        SELECT worker_id, id, coalesce(delivered, 0)
        FROM unnest($1::text[], $2::text[]) AS asked (worker_id, id)
        LEFT JOIN spools USING (worker_id, id)
        """,
        *zip(*keys, strict=True),
    )
    return {(worker_id, spool_id): number for worker_id, spool_id, number in rows}


async def forget_old(connection: Connection) -> None:
    await connection.execute(
        """
        DELETE FROM spools USING (
            SELECT worker_id, id, rank() OVER (PARTITION BY worker_id ORDER BY created_at DESC)
            FROM spools) ranked
        WHERE (spools.worker_id, spools.id) = (ranked.worker_id, ranked.id) AND rank > $1
        """,
        _KEPT,
    )
