"""The lease under which one replica mints a secret's token."""

from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_vault.db.secrets import label_of
from caisson_vault.model.envelopes import Envelope


class MintState(NamedTuple):
    """The id and the version together stand for one value that an admin gave."""

    id: int
    version: int
    binding: bytes
    lease: str
    # The lease, or the pause after a failure, has not run out.
    held: bool
    error: str
    envelope: Envelope


async def state(connection: Connection, scope: str, name: str) -> MintState | None:
    row = await connection.fetchrow(
        """
        SELECT id, version, binding, mint_lease, coalesce(mint_after > now(), false), mint_error,
            root_key_id, wrapped_key, ciphertext
        FROM secrets JOIN envelopes USING (label) WHERE scope = $1 AND name = $2
        """,
        *(scope, name),
    )
    if not row:
        return None
    secret_id, version, binding, lease, held, error, *sealed = row
    envelope = Envelope(label_of(scope, name), *sealed)
    return MintState(secret_id, version, binding, lease, held, error, envelope)


async def take_lease(connection: Connection, seen: MintState, lease: str, seconds: float) -> bool:
    taken = await connection.fetchval(
        """
        UPDATE secrets SET mint_lease = $4, mint_after = now() + make_interval(secs => $5)
        WHERE id = $1 AND version = $2 AND mint_lease = $3 AND coalesce(mint_after <= now(), true)
        RETURNING true
        """,
        *(seen.id, seen.version, seen.lease, lease, seconds),
    )
    return bool(taken)


async def end_lease(
    connection: Connection, secret_id: int, lease: str, error: str = "", pause_seconds: float = 0
) -> None:
    await connection.execute(
        """
        UPDATE secrets
        SET mint_lease = '', mint_error = $3, mint_after = now() + make_interval(secs => $4)
        WHERE id = $1 AND mint_lease = $2
        """,
        *(secret_id, lease, error, pause_seconds),
    )
