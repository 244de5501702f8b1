"""Sandboxes' leases. They are apart from operations, so a renewal waits for none."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.database import Connection


class Lapsed(NamedTuple):
    id: str
    version: int
    worker_id: str | None
    stores_volumes: bool


async def tick(connection: Connection) -> None:
    # From the row itself and not `lease_now`, which would miss a tick that this one waited for.
    await connection.execute(
        """UPDATE lease_clock SET tick_time = now(),
            seconds = seconds + least(greatest(extract(epoch FROM now() - tick_time), 0), 5)"""
    )


async def renew(connection: Connection, sandbox_id: str, seconds: int) -> None:
    await connection.execute(
        """UPDATE sandboxes SET lease_seconds = $2, lease_end = lease_now() + nullif($2::bigint, 0)
        WHERE id = $1""",
        *(sandbox_id, seconds),
    )


async def lapsed(connection: Connection, skip: Sequence[str], limit: int) -> list[Lapsed]:
    rows = await connection.fetch(
        """SELECT id, turn, worker_id, mounts @> '[{"read_only": false}]' FROM sandboxes
        WHERE lease_end < (SELECT lease_now()) AND state <> 'deleted' AND owner IS NULL
            AND id NOT IN (SELECT unnest($1::text[]))
        ORDER BY lease_end LIMIT $2""",
        *(skip, limit),
    )
    return [Lapsed(*row) for row in rows]


async def has_lapsed(connection: Connection, sandbox_id: str) -> bool:
    query = "SELECT lease_end < lease_now() FROM sandboxes WHERE id = $1"
    return bool(await connection.fetchval(query, sandbox_id))
