"""For tests that keep a transaction open, and see who waits for it."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg

from tests.scheduler.cluster import eventually


@asynccontextmanager
async def transaction(cluster, *statements):
    """Runs them, and commits at the end of the block."""
    connection = await asyncpg.connect(cluster.url, server_settings={"search_path": "scheduler"})
    try:
        async with connection.transaction():
            for statement in statements:
                await connection.execute(statement)
            yield connection
    finally:
        await connection.close()


async def waiting(cluster, count=1):
    """Returns once so many transactions wait for a lock."""

    # Not a scheduler's pruning, which it does as it starts.
    query = """SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE NOT granted AND query NOT LIKE 'DELETE%'"""

    async def enough():
        return len(await cluster.sql(query)) >= count

    await eventually(enough)


async def blocked(cluster, call):
    """Starts a call, and gives its task once it waits for a lock."""
    task = asyncio.ensure_future(call)
    waits = asyncio.ensure_future(waiting(cluster))
    await asyncio.wait([task, waits], return_when=asyncio.FIRST_COMPLETED)
    waits.cancel()
    assert not task.done(), f"It did not wait: {task}"
    return task
