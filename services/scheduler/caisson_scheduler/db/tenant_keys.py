"""Which data key is whose, and its newest version. The keys themselves are the vault's."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from caisson_lib.database import Connection

_SELECT = "SELECT tenant, owner, version FROM tenant_keys"


class KeyRecord(NamedTuple):
    tenant: str
    owner: bytes
    # Zero until the vault has made the first.
    version: int


async def of_tenant(connection: Connection, tenant: str) -> KeyRecord | None:
    row = await connection.fetchrow(f"{_SELECT} WHERE tenant = $1", tenant)
    return KeyRecord(*row) if row else None


async def of_owner(connection: Connection, owner: bytes) -> KeyRecord | None:
    row = await connection.fetchrow(f"{_SELECT} WHERE owner = $1", owner)
    return KeyRecord(*row) if row else None


async def owners(connection: Connection, tenants: Sequence[str]) -> dict[str, bytes]:
    rows = await connection.fetch(f"{_SELECT} WHERE tenant = ANY($1)", tenants)
    return {row["tenant"]: row["owner"] for row in rows}


async def tenants_by_owner(connection: Connection, tags: Sequence[bytes]) -> dict[bytes, str]:
    rows = await connection.fetch(f"{_SELECT} WHERE owner = ANY($1)", tags)
    return {row["owner"]: row["tenant"] for row in rows}


async def insert(connection: Connection, tenant: str, owner: bytes) -> None:
    """Does nothing if the tenant has a key."""
    query = "INSERT INTO tenant_keys (tenant, owner) VALUES ($1, $2) ON CONFLICT DO NOTHING"
    await connection.execute(query, tenant, owner)


async def raise_version(connection: Connection, owner: bytes, version: int) -> None:
    query = "UPDATE tenant_keys SET version = greatest(version, $2) WHERE owner = $1"
    await connection.execute(query, owner, version)


async def absent(connection: Connection, owners: Collection[bytes]) -> set[bytes]:
    query = "SELECT unnest($1::bytea[]) EXCEPT SELECT owner FROM tenant_keys"
    return {row[0] for row in await connection.fetch(query, list(owners))}
