"""Which root keys the database needs, and whether a copy of each has been checked."""

from collections.abc import Collection
from datetime import datetime

import asyncpg


async def needed(connection: "asyncpg.Connection[asyncpg.Record]") -> dict[str, datetime | None]:
    """When a copy was last checked, by the key's id."""
    rows = await connection.fetch(
        """SELECT root_key_id, checked_at FROM (SELECT DISTINCT root_key_id FROM envelopes) AS used
        LEFT JOIN root_key_copies USING (root_key_id)"""
    )
    return {row[0]: row[1] for row in rows}


async def note(connection: "asyncpg.Connection[asyncpg.Record]", key_ids: Collection[str]) -> None:
    await connection.execute(
        """INSERT INTO root_key_copies SELECT unnest($1::text[])
        ON CONFLICT (root_key_id) DO UPDATE SET checked_at = now()""",
        list(key_ids),
    )
