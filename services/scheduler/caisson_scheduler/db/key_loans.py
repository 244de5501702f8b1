"""Which worker may have which tenant's keys."""

from collections.abc import Sequence

from caisson_lib.database import Connection
from caisson_scheduler.db.workers import LOST


async def lend(
    connection: Connection,
    loan_id: str,
    address: str,
    tenants: Sequence[str],
    seconds: float,
    object_id: str | None = None,
) -> None:
    """A repeat extends the loan."""
    await connection.execute(
        """INSERT INTO key_loans SELECT $1, id, $3, $5, now() + make_interval(secs => $4)
        FROM workers WHERE address = $2 ORDER BY heartbeat_time DESC LIMIT 1
        ON CONFLICT (id) DO UPDATE SET expire_time = excluded.expire_time""",
        *(loan_id, address, tenants, seconds, object_id),
    )


async def end(connection: Connection, loan_id: str) -> None:
    await connection.execute("DELETE FROM key_loans WHERE id = $1", loan_id)


async def prune(connection: Connection) -> None:
    await connection.execute("DELETE FROM key_loans WHERE expire_time < now()")


async def is_shut_out(connection: Connection, worker_id: str, generation: int) -> bool:
    """Whether it was removed, or another host has taken its name."""
    query = f"""SELECT generation > $2 OR (generation = $2 AND removed AND {LOST})
        FROM workers w WHERE id = $1"""
    return bool(await connection.fetchval(query, worker_id, generation))


async def has_work(connection: Connection, worker_id: str, generation: int, tenant: str) -> bool:
    """A worker that was given up has none, though its lost sandboxes still name it."""
    found = await connection.fetchval(
        f"""SELECT EXISTS (SELECT FROM sandboxes WHERE worker_id = $1 AND $3 = ANY(key_tenants))
            OR EXISTS (SELECT FROM key_loans WHERE worker_id = $1 AND expire_time > now()
                AND $3 = ANY(tenants || tenants_to_read(ARRAY[object_id])))
            OR EXISTS (SELECT FROM sandboxes WHERE owner IS NOT NULL
                AND operation ->> 'previous_worker_id' = $1 AND $3 = ANY(key_tenants))
            OR $3 = ANY(tenants_to_read(ARRAY(SELECT substr(template, 2) FROM warm_machines
                WHERE worker_id = $1 AND starts_with(template, '@'))))
        FROM workers w WHERE id = $1 AND generation = $2 AND NOT {LOST}""",
        *(worker_id, generation, tenant),
    )
    return bool(found)
