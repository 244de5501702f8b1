"""Tenants that are being erased. Meanwhile a trigger refuses them anything new."""

from caisson_lib.database import Connection


async def begin(connection: Connection, tenant: str, owner: int) -> None:
    """Call it in a transaction. It waits for those that the trigger has already let through."""
    await connection.execute("SELECT pg_advisory_xact_lock(hashtext('erasures'))")
    query = "INSERT INTO erasures VALUES ($1, $2) ON CONFLICT DO NOTHING"
    await connection.execute(query, tenant, owner)


async def users_outside(connection: Connection, tenant: str, limit: int) -> list[str]:
    """The sandboxes of other scopes that need its key."""
    rows = await connection.fetch(
        """SELECT id FROM sandboxes
        WHERE state <> 'deleted' AND $1 = ANY(key_tenants) AND tenant_of(scope) <> $1
        ORDER BY position LIMIT $2""",
        tenant,
        limit,
    )
    return [row[0] for row in rows]


async def adopt(connection: Connection, owner: int) -> None:
    await connection.execute("UPDATE erasures SET owner = $1 WHERE has_died(owner)", owner)


async def owned(connection: Connection, owner: int) -> list[str]:
    query = "SELECT tenant FROM erasures WHERE owner = $1"
    return [row[0] for row in await connection.fetch(query, owner)]


async def owner_of(connection: Connection, tenant: str) -> int | None:
    query = "SELECT owner FROM erasures WHERE tenant = $1"
    owner: int | None = await connection.fetchval(query, tenant)
    return owner


async def sandbox_ids(connection: Connection, tenant: str, limit: int) -> list[str]:
    query = "SELECT id FROM sandboxes WHERE state <> 'deleted' AND tenant_of(scope) = $1 LIMIT $2"
    return [row[0] for row in await connection.fetch(query, tenant, limit)]


async def delete_stored(connection: Connection, tenant: str) -> None:
    """Once it has no sandbox. The garbage collector then removes the objects."""
    for table in ("templates", "snapshots", "volumes", "recordings"):
        await connection.execute(f"DELETE FROM {table} WHERE tenant_of(scope) = $1", tenant)


async def end(connection: Connection, tenant: str) -> None:
    """Call it in a transaction. A later tenant of this name gets a key with another owner's tag."""
    await connection.execute(
        """UPDATE objects SET key_tenants = array_remove(key_tenants, $1)
        WHERE $1 = ANY(key_tenants)""",
        tenant,
    )
    await connection.execute("DELETE FROM key_loans WHERE $1 = ANY(tenants)", tenant)
    for table in ("pool_uses", "tenant_keys", "erasures"):
        await connection.execute(f"DELETE FROM {table} WHERE tenant = $1", tenant)
