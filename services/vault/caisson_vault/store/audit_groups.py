"""The audit records that count against one bound: a tenant's, of one category."""

from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_vault.audit_bounds import Category, Cut
from caisson_vault.store.audit import TENANT

_GROUP = f"FROM audit WHERE {TENANT} = $1 AND category = $2 AND sequence <= $3"


class Group(NamedTuple):
    tenant: str
    category: int


async def arrivals(connection: Connection, after: int, up_to: int) -> dict[Group, int]:
    rows = await connection.fetch(
        f"""
        SELECT {TENANT}, category, count(*) FROM audit
        WHERE sequence > $1 AND sequence <= $2 AND category <> 0 GROUP BY 1, 2
        """,
        *(after, up_to),
    )
    return {Group(tenant, category): count for tenant, category, count in rows}


async def counts(connection: Connection, group: Group, up_to: int) -> dict[tuple[str, str], int]:
    query = f"SELECT scope, sandbox_id, count(*) {_GROUP} GROUP BY 1, 2"
    rows = await connection.fetch(query, *group, up_to)
    return {(scope, sandbox_id): count for scope, sandbox_id, count in rows}


async def all_but_newest(connection: Connection, group: Group, cut: Cut, up_to: int) -> list[int]:
    """Oldest first."""
    sequences: list[int] = await connection.fetchval(
        f"""
        SELECT array(
            SELECT sequence {_GROUP}
                AND sandbox_id = coalesce($5, sandbox_id) AND scope = coalesce($6, scope)
            ORDER BY sequence DESC OFFSET $4)
        """,
        *(*group, up_to, *cut),
    )
    return sequences[::-1]


async def move(connection: Connection, sequences: list[int], category: Category) -> None:
    query = "UPDATE audit SET category = $2 WHERE sequence = ANY($1)"
    await connection.execute(query, sequences, category)
