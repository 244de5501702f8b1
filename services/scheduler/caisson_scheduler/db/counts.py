"""Counts for the metrics. None reads a deleted sandbox."""

from caisson_lib.database import Connection


async def sandboxes_by_state(connection: Connection) -> dict[str, int]:
    query = "SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY state"
    return {row["state"]: row["count"] for row in await connection.fetch(query)}


async def operation_ids(connection: Connection) -> list[str]:
    query = "SELECT operation ->> 'id' FROM sandboxes WHERE owner IS NOT NULL"
    return [row[0] for row in await connection.fetch(query)]
