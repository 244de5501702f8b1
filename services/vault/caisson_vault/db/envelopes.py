"""Encrypted values."""

from collections.abc import Iterable

from caisson_lib.database import Connection
from caisson_vault.model.envelopes import Envelope

_SELECT = "SELECT label, root_key_id, wrapped_key, ciphertext FROM envelopes"


async def is_empty(connection: Connection) -> bool:
    return not await connection.fetchval("SELECT EXISTS (SELECT FROM envelopes)")


async def get(connection: Connection, label: str) -> Envelope | None:
    row = await connection.fetchrow(f"{_SELECT} WHERE label = $1", label)
    return Envelope(*row) if row else None


async def wrapped_by_others(connection: Connection, key_id: str, limit: int) -> list[Envelope]:
    rows = await connection.fetch(f"{_SELECT} WHERE root_key_id <> $1 LIMIT $2", key_id, limit)
    return [Envelope(*row) for row in rows]


async def put(connection: Connection, envelopes: Iterable[Envelope]) -> None:
    await connection.executemany(
        """
        INSERT INTO envelopes (label, root_key_id, wrapped_key, ciphertext) VALUES ($1, $2, $3, $4)
        ON CONFLICT (label) DO UPDATE SET root_key_id = $2, wrapped_key = $3, ciphertext = $4
        """,
        envelopes,
    )


async def delete_all(connection: Connection, prefix: str) -> int:
    query = "DELETE FROM envelopes WHERE starts_with(label, $1) RETURNING 1"
    return len(await connection.fetch(query, prefix))
