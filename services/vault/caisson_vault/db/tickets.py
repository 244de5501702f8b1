"""Tickets that have yet to be spent."""

from caisson_lib.database import Connection


async def insert(
    connection: Connection, digest: bytes, key_id: str, sealed_key: bytes, seconds: int
) -> None:
    await connection.execute(
        "INSERT INTO tickets VALUES ($1, $2, $3, now() + make_interval(secs => $4))",
        *(digest, key_id, sealed_key, seconds),
    )


async def prune(connection: Connection, key_id: str, keep: int) -> None:
    """Removes all that have expired, and all but this key's newest."""
    await connection.execute(
        """
        DELETE FROM tickets WHERE expires_at <= now() OR digest IN (
            SELECT digest FROM tickets WHERE key_id = $1 ORDER BY expires_at DESC OFFSET $2
        )
        """,
        *(key_id, keep),
    )


async def take(connection: Connection, digest: bytes) -> bytes | None:
    query = "DELETE FROM tickets WHERE digest = $1 AND expires_at > now() RETURNING sealed_key"
    sealed_key: bytes | None = await connection.fetchval(query, digest)
    return sealed_key
