"""Warm VMs, and the templates and shapes that have been asked for."""

from collections.abc import Mapping, Sequence

from caisson_lib.database import Connection
from caisson_scheduler.model.pool_sizing import DEMAND_SECONDS, POPULARITY_SECONDS, PoolKey, PoolUse
from caisson_scheduler.model.shape import Shape

_KEY = "template, cpus, memory_mib, disk_mib"


def _aged(table: str, column: str, seconds: int) -> str:
    age = f"extract(epoch FROM now() - {table}.use_time)::float8"
    return f"{table}.{column} * exp(-least({age} / {seconds}, 50))"


_DEMAND = _aged("pools", "demand", DEMAND_SECONDS)
_POPULARITY = _aged("pool_uses", "popularity", POPULARITY_SECONDS)


async def note_use(connection: Connection, key: PoolKey, tenant: str, creates: int) -> None:
    """A use with no creates from the pool still makes the template worth preparing."""
    await connection.execute(
        f"""WITH pool AS (
            INSERT INTO pools VALUES ($1, $2, $3, $4, now(), $5)
            ON CONFLICT ({_KEY}) DO UPDATE SET use_time = now(), demand = {_DEMAND} + $5
            RETURNING {_KEY})
        INSERT INTO pool_uses SELECT $6, {_KEY}, now(), greatest($5, 1) FROM pool
        ON CONFLICT (tenant, {_KEY})
        DO UPDATE SET use_time = now(), popularity = {_POPULARITY} + excluded.popularity""",
        key.template,
        *key.shape,
        creates,
        tenant,
    )


async def lock_uses(connection: Connection, idle_seconds: float, each: int) -> list[PoolUse]:
    """Each tenant's kept and most popular pools. Others wait to choose until the commit."""
    await connection.execute("LOCK pools IN SHARE ROW EXCLUSIVE MODE")
    rows = await connection.fetch(
        f"""SELECT tenant, popularity, kept, {_KEY} FROM (
            SELECT pool_uses.tenant, {_POPULARITY} AS popularity, {_KEY},
                pools.tenant IS NOT NULL AS kept,
                row_number() OVER (PARTITION BY pool_uses.tenant ORDER BY {_POPULARITY} DESC) AS n
            FROM pool_uses JOIN pools USING ({_KEY})
            WHERE pool_uses.use_time > now() - make_interval(secs => $1)) ranked
        WHERE kept OR n <= $2""",
        idle_seconds,
        each,
    )
    return [
        PoolUse(tenant, PoolKey(template, Shape(*shape)), popularity, is_kept)
        for tenant, popularity, is_kept, template, *shape in rows
    ]


async def keep_only(connection: Connection, chosen: Mapping[PoolKey, str]) -> None:
    await connection.execute("UPDATE pools SET tenant = NULL WHERE tenant IS NOT NULL")
    await connection.executemany(
        f"UPDATE pools SET tenant = $5 WHERE ({_KEY}) = ($1, $2, $3, $4)",
        [(key.template, *key.shape, tenant) for key, tenant in chosen.items()],
    )


async def kept(connection: Connection, idle_seconds: float) -> dict[PoolKey, tuple[str, float]]:
    """Each one's tenant and demand, those in most demand first."""
    rows = await connection.fetch(
        f"""SELECT tenant, {_DEMAND}, {_KEY} FROM pools
        WHERE tenant IS NOT NULL AND use_time > now() - make_interval(secs => $1)
        ORDER BY 2 DESC, use_time DESC""",
        idle_seconds,
    )
    return {
        PoolKey(template, Shape(*shape)): (tenant, demand)
        for tenant, demand, template, *shape in rows
    }


async def add(connection: Connection, vm_id: str, worker_id: str, key: PoolKey, owner: int) -> None:
    await connection.execute(
        "INSERT INTO warm_machines VALUES ($1, $2, $3, $4, $5, $6, $7)",
        vm_id,
        worker_id,
        key.template,
        *key.shape,
        owner,
    )


async def mark_ready(connection: Connection, vm_id: str) -> bool:
    query = "UPDATE warm_machines SET filler = NULL WHERE id = $1 RETURNING true"
    return bool(await connection.fetchval(query, vm_id))


async def remove(connection: Connection, ids: Sequence[str]) -> list[str]:
    """Returns those that no create had claimed or was claiming."""
    rows = await connection.fetch(
        """DELETE FROM warm_machines WHERE id IN (
            SELECT id FROM warm_machines WHERE id = ANY($1) FOR UPDATE SKIP LOCKED)
        RETURNING id""",
        ids,
    )
    return [row["id"] for row in rows]


async def remove_unfinished(connection: Connection, worker_id: str, owner: int) -> None:
    await connection.execute(
        "DELETE FROM warm_machines WHERE worker_id = $1 AND (filler = $2 OR has_died(filler))",
        worker_id,
        owner,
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
    for table in ("pools", "pool_uses"):
        query = f"DELETE FROM {table} WHERE use_time < now() - make_interval(secs => $1)"
        await connection.execute(query, idle_seconds)
