"""Secrets' records. Their values are envelopes."""

from typing import Any

from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage
from caisson_proto.api.v1.secret_pb2 import Binding, Secret
from caisson_vault.db import subtree_sql, within_sql
from caisson_vault.model.envelopes import Envelope
from caisson_vault.model.limits import budget_of
from caisson_vault.model.secrets import MEMBER_PREFIX

_WITH_USES = """
    SELECT secrets.*, coalesce(uses, 0) AS uses
    FROM secrets LEFT JOIN meters ON owner = id AND sandbox_id = ''
"""


def label_of(scope: str, name: str) -> str:
    """Always worked out, never read back, so that a row cannot point to another's value."""
    return f"secret {scope}/{name}"


def _secret(row: Any) -> Secret:
    return Secret(
        name=row["name"],
        scope=row["scope"],
        binding=Binding.FromString(row["binding"]),
        rate=row["rate"],
        budget=row["budget"],
        uses=row["uses"],
        version=row["version"],
        create_time=row["created_at"],
        update_time=row["updated_at"],
        shared=row["shared"],
        etag=str(row["revision"]),
        mint_error=row["mint_error"],
    )


async def get(connection: Connection, scope: str, name: str) -> Secret | None:
    row = await connection.fetchrow(f"{_WITH_USES} WHERE scope = $1 AND name = $2", scope, name)
    return _secret(row) if row else None


async def sealed(connection: Connection, scope: str, name: str) -> tuple[Envelope, bytes]:
    """A stored secret's value, and the binding that it was sealed with."""
    row = await connection.fetchrow(
        """
        SELECT root_key_id, wrapped_key, ciphertext, binding
        FROM secrets JOIN envelopes USING (label) WHERE scope = $1 AND name = $2
        """,
        *(scope, name),
    )
    assert row
    return Envelope(label_of(scope, name), row[0], row[1], row[2]), row[3]


async def nearest(connection: Connection, scope: str, names: list[str]) -> dict[str, Secret]:
    """What each name stands for in a scope: its own secret, or the nearest shared one above."""
    rows = await connection.fetch(
        f"""
        {_WITH_USES} WHERE scope = ANY($2) AND name = ANY($3) AND (shared OR scope = $1)
        ORDER BY scope
        """,
        *(scope, lineage(scope), names),
    )
    return {row["name"]: _secret(row) for row in rows}


async def page(
    connection: Connection, scope: str, above: list[str], after: tuple[str, str], limit: int
) -> list[Secret]:
    """The secrets at or below a scope, and those that the scopes `above` share."""
    rows = await connection.fetch(
        f"""
        {_WITH_USES} WHERE ({within_sql("scope", "$1")} OR shared AND scope = ANY($5))
            AND (scope, name) > ($2, $3) AND name NOT LIKE '{MEMBER_PREFIX}%'
        ORDER BY scope, name LIMIT $4
        """,
        *(scope, *after, limit, above),
    )
    return list(map(_secret, rows))


async def count(connection: Connection, tenant: str, *, members: bool) -> int:
    found: int = await connection.fetchval(
        f"""
        SELECT count(*) FROM secrets
        WHERE {subtree_sql("scope", "$1")} AND (name LIKE '{MEMBER_PREFIX}%') = $2
        """,
        *(tenant, members),
    )
    return found


async def named_like(connection: Connection, scope: str, prefix: str) -> list[str]:
    query = "SELECT name FROM secrets WHERE scope = $1 AND name > $2 AND name < $2 || '~'"
    return [row["name"] for row in await connection.fetch(query, scope, prefix)]


async def unused_members(
    connection: Connection, older_than_seconds: float, limit: int
) -> list[tuple[str, str]]:
    rows = await connection.fetch(
        f"""
        SELECT scope, name FROM secrets
        WHERE name LIKE '{MEMBER_PREFIX}%' AND updated_at < now() - make_interval(secs => $1)
            AND NOT EXISTS (SELECT FROM granted_secrets granted
                WHERE (granted.secret_scope, granted.name) = (secrets.scope, secrets.name))
        LIMIT $2
        """,
        *(older_than_seconds, limit),
    )
    return [(scope, name) for scope, name in rows]


async def put(connection: Connection, secret: Secret, binding: bytes) -> Secret:
    label = label_of(secret.scope, secret.name)
    row = await connection.fetchrow(
        """
        INSERT INTO secrets (scope, name, label, binding, rate, budget, shared)
        VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (scope, name) DO UPDATE SET
            label = $3, binding = $4, rate = $5, budget = $6, shared = $7,
            revision = excluded.revision, version = secrets.version + 1, updated_at = now(),
            mint_lease = '', mint_after = NULL, mint_error = ''
        RETURNING *, coalesce((SELECT uses FROM meters WHERE owner = id), 0) AS uses
        """,
        *(secret.scope, secret.name, label, binding, secret.rate, budget_of(secret), secret.shared),
    )
    return _secret(row)


async def set_shared(connection: Connection, scope: str, name: str, shared: bool) -> None:
    await connection.execute(
        """
        UPDATE secrets SET shared = $3, revision = DEFAULT, updated_at = now()
        WHERE scope = $1 AND name = $2
        """,
        *(scope, name, shared),
    )


async def reset_uses(connection: Connection, scope: str, name: str) -> None:
    await connection.execute(
        "DELETE FROM meters USING secrets WHERE owner = id AND scope = $1 AND name = $2",
        *(scope, name),
    )


async def delete(connection: Connection, scope: str, name: str) -> None:
    await reset_uses(connection, scope, name)
    await connection.execute("DELETE FROM secrets WHERE scope = $1 AND name = $2", scope, name)
    await connection.execute("DELETE FROM envelopes WHERE label = $1", label_of(scope, name))


async def delete_all(connection: Connection, tenant: str) -> int:
    rows = await connection.fetch(
        f"DELETE FROM secrets WHERE {subtree_sql('scope', '$1')} RETURNING id, scope, name", tenant
    )
    await connection.execute("DELETE FROM meters WHERE owner = ANY($1)", [r["id"] for r in rows])
    labels = [label_of(row["scope"], row["name"]) for row in rows]
    await connection.execute("DELETE FROM envelopes WHERE label = ANY($1)", labels)
    return len(rows)
