"""API keys."""

from datetime import datetime
from typing import Any

from caisson_lib.database import Connection
from caisson_proto.api.v1.key_pb2 import Key
from caisson_vault.db import subtree_sql, within_sql


def _key(row: Any) -> Key:
    return Key(
        id=row["id"],
        name=row["name"],
        scope=row["scope"],
        role=row["role"],
        issuer_id=row["issuer_id"],
        create_time=row["created_at"],
        expire_time=row["expires_at"],
        revoke_time=row["revoked_at"],
    )


async def insert(
    connection: Connection, key: Key, digest: bytes, expires_at: datetime | None
) -> Key:
    row = await connection.fetchrow(
        """
        INSERT INTO keys (id, digest, name, scope, role, issuer_id, expires_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *
        """,
        *(key.id, digest, key.name, key.scope, key.role, key.issuer_id, expires_at),
    )
    return _key(row)


async def count(connection: Connection, tenant: str) -> int:
    query = f"SELECT count(*) FROM keys WHERE {subtree_sql('scope', '$1')}"
    return int(await connection.fetchval(query, tenant))


async def forget_ended(connection: Connection, tenant: str, limit: int) -> int:
    """Deletes the oldest ended keys, but none that a revocation needs to find its descendants."""
    rows = await connection.fetch(
        f"""
        DELETE FROM keys WHERE id IN (
            SELECT id FROM keys ended
            WHERE {subtree_sql("scope", "$1")} AND (revoked_at IS NOT NULL OR expires_at <= now())
                AND NOT EXISTS (SELECT FROM keys WHERE issuer_id = ended.id)
            ORDER BY position LIMIT $2)
        RETURNING 1
        """,
        *(tenant, limit),
    )
    return len(rows)


async def by_digest(connection: Connection, digest: bytes) -> Key | None:
    row = await connection.fetchrow("SELECT * FROM keys WHERE digest = $1", digest)
    return _key(row) if row else None


async def by_id(connection: Connection, key_id: str) -> Key | None:
    row = await connection.fetchrow("SELECT * FROM keys WHERE id = $1", key_id)
    return _key(row) if row else None


async def page(connection: Connection, scope: str, after_id: str | None, limit: int) -> list[Key]:
    rows = await connection.fetch(
        f"""
        SELECT * FROM keys WHERE {within_sql("scope", "$1")}
          AND ($2::text IS NULL OR position < (SELECT position FROM keys WHERE id = $2))
        ORDER BY position DESC LIMIT $3
        """,
        *(scope, after_id, limit),
    )
    return list(map(_key, rows))


async def revoke(connection: Connection, key_id: str) -> Key:
    query = "UPDATE keys SET revoked_at = now() WHERE id = $1 RETURNING *"
    return _key(await connection.fetchrow(query, key_id))


async def revoke_issued(connection: Connection, key_id: str, except_id: str) -> list[Key]:
    """Revokes the live keys that descend from one, but not by way of `except_id`."""
    rows = await connection.fetch(
        """
        WITH RECURSIVE issued AS (
            SELECT $1::text AS id
            UNION SELECT k.id FROM keys k JOIN issued ON k.issuer_id = issued.id WHERE k.id <> $2)
        UPDATE keys SET revoked_at = now()
        WHERE id IN (SELECT id FROM issued) AND id <> $1 AND revoked_at IS NULL
            AND (expires_at IS NULL OR expires_at > now())
        RETURNING *
        """,
        *(key_id, except_id),
    )
    return list(map(_key, rows))


async def revoke_all(connection: Connection, tenant: str) -> int:
    query = f"""UPDATE keys SET revoked_at = now()
        WHERE {subtree_sql("scope", "$1")} AND revoked_at IS NULL RETURNING 1"""
    return len(await connection.fetch(query, tenant))
