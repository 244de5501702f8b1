"""Join tokens, and the workers that have joined."""

from dataclasses import astuple
from datetime import datetime

from caisson_lib.database import Connection
from caisson_vault.model.join_rules import Membership


async def add_token(
    connection: Connection, token_id: str, uses: int, expires: datetime, revoke_earlier: bool
) -> None:
    await connection.execute(
        "DELETE FROM join_tokens WHERE $1 OR expires_at <= now()", revoke_earlier
    )
    await connection.execute("INSERT INTO join_tokens VALUES ($1, $2, $3)", token_id, uses, expires)


async def uses_left(connection: Connection, token_id: str) -> int | None:
    query = "SELECT uses_left FROM join_tokens WHERE id = $1 AND expires_at > now()"
    uses: int | None = await connection.fetchval(query, token_id)
    return uses


async def spend(connection: Connection, token_id: str) -> None:
    query = "UPDATE join_tokens SET uses_left = uses_left - 1 WHERE id = $1"
    await connection.execute(query, token_id)


async def get(connection: Connection, name: str) -> Membership | None:
    row = await connection.fetchrow("SELECT * FROM members WHERE name = $1", name)
    return Membership(*row) if row else None


async def put(connection: Connection, member: Membership) -> None:
    await connection.execute(
        """INSERT INTO members VALUES ($1, $2, $3, $4, $5) ON CONFLICT (name) DO UPDATE
        SET generation = $2, public_key = $3, token_id = $4, dismissed = $5""",
        *astuple(member),
    )
