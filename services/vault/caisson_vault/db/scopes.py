"""Scopes' ceilings and limits."""

from collections.abc import Collection
from typing import Any, NamedTuple

from caisson_lib.database import Connection
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.scope_pb2 import Scope
from caisson_vault.db import subtree_sql, within_sql
from caisson_vault.model.limits import budget_of


class StoredLimit(NamedTuple):
    id: int
    scope: str
    secret: str
    per_sandbox: bool
    rate: str
    budget: int | None
    uses: int


async def limits_of(connection: Connection, paths: Collection[str]) -> list[StoredLimit]:
    rows = await connection.fetch(
        """
        SELECT id, scope, secret, per_sandbox, rate, budget, coalesce(uses, 0)
        FROM limits LEFT JOIN meters ON owner = id AND sandbox_id = ''
        WHERE scope = ANY($1) ORDER BY secret, per_sandbox
        """,
        list(paths),
    )
    return [StoredLimit(*row) for row in rows]


async def ceilings(connection: Connection, paths: list[str]) -> list[tuple[str, Policy]]:
    """Nearest first."""
    rows = await connection.fetch(
        """
        SELECT path, ceiling FROM scopes WHERE path = ANY($1) AND ceiling IS NOT NULL
        ORDER BY path DESC
        """,
        paths,
    )
    return [(path, Policy.FromString(ceiling)) for path, ceiling in rows]


async def _with_limits(connection: Connection, rows: list[Any]) -> list[Scope]:
    scopes = {
        row["path"]: Scope(
            path=row["path"],
            ceiling=None if row["ceiling"] is None else Policy.FromString(row["ceiling"]),
            update_time=row["updated_at"],
            api_rate=row["api_rate"],
        )
        for row in rows
    }
    for limit in await limits_of(connection, scopes):
        scopes[limit.scope].limits.add(
            secret=limit.secret,
            per_sandbox=limit.per_sandbox,
            rate=limit.rate,
            budget=limit.budget,
            uses=limit.uses,
        )
    return list(scopes.values())


async def get(connection: Connection, path: str) -> Scope | None:
    rows = await connection.fetch("SELECT * FROM scopes WHERE path = $1", path)
    return (await _with_limits(connection, rows))[0] if rows else None


async def page(connection: Connection, scope: str, after: str | None, limit: int) -> list[Scope]:
    rows = await connection.fetch(
        f"""
        SELECT * FROM scopes WHERE {within_sql("path", "$1")} AND ($2::text IS NULL OR path > $2)
        ORDER BY path LIMIT $3
        """,
        *(scope, after, limit),
    )
    return await _with_limits(connection, rows)


async def in_use(connection: Connection, path: str) -> bool:
    """Whether it, or a scope below it, has a record, a key or a secret."""
    found: bool = await connection.fetchval(
        f"""
        SELECT EXISTS (SELECT FROM scopes WHERE {subtree_sql("path", "$1")})
            OR EXISTS (SELECT FROM keys WHERE {subtree_sql("scope", "$1")})
            OR EXISTS (SELECT FROM secrets WHERE {subtree_sql("scope", "$1")})
        """,
        path,
    )
    return found


async def paths(connection: Connection, scope: str, limit: int) -> list[str]:
    query = f"SELECT path FROM scopes WHERE {within_sql('path', '$1')} LIMIT $2"
    return [path for (path,) in await connection.fetch(query, scope, limit)]


async def count(connection: Connection, tenant: str) -> int:
    query = f"SELECT count(*) FROM scopes WHERE {subtree_sql('path', '$1')}"
    return int(await connection.fetchval(query, tenant))


async def put(connection: Connection, scope: Scope, *, reset_uses: bool) -> None:
    """Limits that stay keep their counts, unless those are reset."""
    await connection.execute(
        """
        INSERT INTO scopes (path, ceiling, api_rate) VALUES ($1, $2, $3)
        ON CONFLICT (path) DO UPDATE SET ceiling = $2, api_rate = $3, updated_at = now()
        """,
        scope.path,
        scope.ceiling.SerializeToString() if scope.HasField("ceiling") else None,
        scope.api_rate,
    )
    kept = set() if reset_uses else {(limit.secret, limit.per_sandbox) for limit in scope.limits}
    await _drop_limits(connection, scope.path, kept)
    await connection.executemany(
        """
        INSERT INTO limits (scope, secret, per_sandbox, rate, budget) VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT (scope, secret, per_sandbox) DO UPDATE SET rate = $4, budget = $5
        """,
        [
            (scope.path, limit.secret, limit.per_sandbox, limit.rate, budget_of(limit))
            for limit in scope.limits
        ],
    )


async def delete(connection: Connection, path: str) -> bool:
    await _drop_limits(connection, path, ())
    return bool(await connection.fetch("DELETE FROM scopes WHERE path = $1 RETURNING 1", path))


async def _drop_limits(
    connection: Connection, path: str, kept: Collection[tuple[str, bool]]
) -> None:
    limits = await limits_of(connection, [path])
    await connection.execute(
        """
        WITH uncounted AS (DELETE FROM meters WHERE owner = ANY($1))
        DELETE FROM limits WHERE id = ANY($1)
        """,
        [limit.id for limit in limits if (limit.secret, limit.per_sandbox) not in kept],
    )
