"""Which schedulers are alive. See `has_died` in the schema."""

import asyncpg

CHANNEL = "caisson_scheduler"


async def register(connection: "asyncpg.Connection[asyncpg.Record]", number: int) -> int:
    """Takes a new number if given zero, and holds its lock until the connection ends."""
    number = number or await connection.fetchval("SELECT nextval('scheduler_numbers')")
    await connection.execute("SELECT pg_advisory_lock(1, $1)", number)
    return number


async def ping(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    await connection.execute("SELECT")
