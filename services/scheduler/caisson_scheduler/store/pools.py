"""Warm VMs, and the templates and shapes that have been asked for."""

from collections.abc import Sequence

from caisson_lib.database import Connection
from caisson_scheduler.pool_plan import DEMAND_SECONDS, PoolKey
from caisson_scheduler.shapes import Size

_DEMAND = f"""pools.demand
    * exp(-least(extract(epoch FROM now() - pools.use_time)::float8 / {DEMAND_SECONDS}, 50))"""


async def note_use(connection: Connection, key: PoolKey, creates: int) -> None:
    await connection.execute(
        f"""INSERT INTO pools VALUES ($1, $2, $3, $4, now(), $5)
        ON CONFLICT (template, cpus, memory_mib, disk_mib)
        DO UPDATE SET use_time = now(), demand = {_DEMAND} + $5""",
        key.template,
        *key.size,
        creates,
    )


async def demand(connection: Connection, idle_seconds: float, limit: int) -> dict[PoolKey, float]:
    """The latest used first."""
    rows = await connection.fetch(
        f"""SELECT {_DEMAND}, template, cpus, memory_mib, disk_mib FROM pools
        WHERE use_time > now() - make_interval(secs => $1) ORDER BY use_time DESC LIMIT $2""",
        idle_seconds,
        limit,
    )
    return {PoolKey(template, Size(*size)): creates for creates, template, *size in rows}


async def add(
    connection: Connection, machine_id: str, worker_id: str, key: PoolKey, filler: int
) -> None:
    await connection.execute(
        "INSERT INTO warm_machines VALUES ($1, $2, $3, $4, $5, $6, $7)",
        machine_id,
        worker_id,
        key.template,
        *key.size,
        filler,
    )


async def mark_ready(connection: Connection, machine_id: str) -> bool:
    query = "UPDATE warm_machines SET filler = NULL WHERE id = $1 RETURNING true"
    return bool(await connection.fetchval(query, machine_id))


async def remove(connection: Connection, ids: Sequence[str]) -> list[str]:
    """Returns those that no create had claimed or was claiming."""
    rows = await connection.fetch(
        """DELETE FROM warm_machines WHERE id IN (
            SELECT id FROM warm_machines WHERE id = ANY($1) FOR UPDATE SKIP LOCKED)
        RETURNING id""",
        ids,
    )
    return [row["id"] for row in rows]


async def remove_unfinished(connection: Connection, worker_id: str, filler: int) -> None:
    await connection.execute(
        "DELETE FROM warm_machines WHERE worker_id = $1 AND (filler = $2 OR has_died(filler))",
        worker_id,
        filler,
    )


async def remove_on(connection: Connection, worker_id: str) -> None:
    """Waits for any create that is claiming one."""
    await connection.execute("DELETE FROM warm_machines WHERE worker_id = $1", worker_id)


async def remove_all(connection: Connection) -> None:
    await connection.execute("DELETE FROM warm_machines")


async def ids_on(connection: Connection, worker_id: str) -> list[str]:
    rows = await connection.fetch("SELECT id FROM warm_machines WHERE worker_id = $1", worker_id)
    return [row["id"] for row in rows]


async def prune(connection: Connection, idle_seconds: float) -> None:
    await connection.execute(
        "DELETE FROM pools WHERE use_time < now() - make_interval(secs => $1)", idle_seconds
    )
