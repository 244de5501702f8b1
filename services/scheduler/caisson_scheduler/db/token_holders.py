"""Which keys have which sandboxes' access tokens."""

from caisson_lib.database import Connection

# So that one sandbox cannot crowd the others out of the list.
MAX_PER_SANDBOX = 16


async def note(connection: Connection, sandbox_id: str, scope: str, key_id: str) -> None:
    await connection.execute(
        """WITH noted AS (
            INSERT INTO token_holders
            SELECT id, $3 FROM sandboxes WHERE id = $1 AND in_scope(scope, $2)
            ON CONFLICT DO NOTHING RETURNING sandbox_id)
        DELETE FROM token_holders WHERE sandbox_id = (SELECT sandbox_id FROM noted) AND key_id IN (
            SELECT key_id FROM token_holders WHERE sandbox_id = $1 ORDER BY time DESC OFFSET $4)""",
        *(sandbox_id, scope, key_id, MAX_PER_SANDBOX - 1),
    )


async def live(connection: Connection, limit: int) -> list[tuple[str, str]]:
    """Pairs of a sandbox's id and a key's."""
    # With a plain join the planner reads the holders of every ended sandbox.
    rows = await connection.fetch(
        """SELECT id, key_id FROM sandboxes,
            unnest(ARRAY(SELECT key_id FROM token_holders WHERE sandbox_id = id)) AS key_id
        WHERE state <> 'deleted' ORDER BY worker_id IS NULL, position DESC LIMIT $1""",
        limit,
    )
    return [(sandbox_id, key_id) for sandbox_id, key_id in rows]
