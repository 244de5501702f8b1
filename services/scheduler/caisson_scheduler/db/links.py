"""The records of links to sandboxes' ports."""

from datetime import UTC

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_proto.api.v1.port_pb2 import Link
from caisson_scheduler.model.paging import Page

MAX_PER_SANDBOX = 10_000


def _parse(row: asyncpg.Record) -> Link:
    fields = {name: row[name] for name in ("id", "port", "key_id", "revoked")}
    return Link(**fields, expire_time=row["expire_time"])


async def note(connection: Connection, sandbox_id: str, link: Link) -> None:
    """A revocation is never refused, or undone."""
    # The api judges expiry by its own clock, so a revocation is kept for a while after it.
    live = await connection.fetchval(
        """WITH expired AS (
            DELETE FROM links WHERE sandbox_id = $1 AND expire_time < now() - interval '5 min')
        SELECT count(*) FROM links WHERE sandbox_id = $1 AND expire_time > now()""",
        sandbox_id,
    )
    if live >= MAX_PER_SANDBOX and not link.revoked:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"Sandbox {sandbox_id} has {MAX_PER_SANDBOX} links that have not expired. "
            "Use one of those, or ask for the token alone.",
        )
    await connection.execute(
        """INSERT INTO links (sandbox_id, id, port, key_id, expire_time, revoked)
        VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (sandbox_id, id) DO UPDATE SET revoked = links.revoked OR $6""",
        *(sandbox_id, link.id, link.port, link.key_id, link.expire_time.ToDatetime(UTC)),
        link.revoked,
    )


async def revoke(connection: Connection, sandbox_id: str, link_id: str) -> Link | None:
    query = "UPDATE links SET revoked = true WHERE sandbox_id = $1 AND id = $2 RETURNING *"
    row = await connection.fetchrow(query, sandbox_id, link_id)
    return _parse(row) if row else None


async def get(connection: Connection, sandbox_id: str, link_id: str) -> Link | None:
    query = "SELECT * FROM links WHERE sandbox_id = $1 AND id = $2"
    row = await connection.fetchrow(query, sandbox_id, link_id)
    return _parse(row) if row else None


async def page(connection: Connection, sandbox_id: str, wanted: Page) -> list[tuple[int, Link]]:
    rows = await connection.fetch(
        """SELECT * FROM links WHERE sandbox_id = $1 AND position < $2 AND expire_time > now()
        ORDER BY position DESC LIMIT $3""",
        *(sandbox_id, wanted.before, wanted.limit),
    )
    return [(row["position"], _parse(row)) for row in rows]
