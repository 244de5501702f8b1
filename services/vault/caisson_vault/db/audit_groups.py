"""The audit records that count against one bound: a tenant's, of one category."""

from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_vault.db.audit import TENANT
from caisson_vault.model.audit_bounds import Category, Owner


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


async def owners(connection: Connection, group: Group, up_to: int) -> dict[int, Owner]:
    """By sequence."""
    rows = await connection.fetch(
        f"""
        SELECT scope, sandbox_id, array_agg(sequence) FROM audit
        WHERE {TENANT} = $1 AND category = $2 AND sequence <= $3 GROUP BY 1, 2
        """,
        *(*group, up_to),
    )
    found: dict[int, Owner] = {}
    for scope, sandbox_id, sequences in rows:
        found.update(dict.fromkeys(sequences, (scope, sandbox_id)))
    return found


async def move(connection: Connection, sequences: list[int], category: Category) -> None:
    query = "UPDATE audit SET category = $2 WHERE sequence = ANY($1)"
    await connection.execute(query, sequences, category)
