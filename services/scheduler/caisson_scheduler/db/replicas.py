"""Which replicas of the scheduler are alive. See `has_died` in the schema."""

import asyncpg

from caisson_lib.database import Connection

CHANNEL = "caisson_scheduler"


async def register(connection: "asyncpg.Connection[asyncpg.Record]", replica_id: int) -> int:
    """Takes a new id if given zero, and holds its lock until the connection ends."""
    replica_id = replica_id or await connection.fetchval("SELECT nextval('scheduler_numbers')")
    await connection.execute("SELECT pg_advisory_lock(1, $1)", replica_id)
    return replica_id


async def ping(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    await connection.execute("SELECT")


async def live(connection: Connection) -> list[int]:
    rows = await connection.fetch(
        """SELECT objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND classid = 1 AND objsubid = 2 AND mode = 'ExclusiveLock'
            AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        ORDER BY 1"""
    )
    return [row[0] for row in rows]
