"""What is in the snapshot store, and what still needs it.

Every reference to an object is a foreign key, so one that is in use cannot become garbage, and
one that is garbage cannot gain a reference, however calls interleave.
"""

from collections.abc import Sequence

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.db import RacedError, object_keys
from caisson_scheduler.db.sandboxes import MOUNTS
from caisson_scheduler.model.mounts import Mount

_BACKUP_LOCK = "hashtext('backup')"


async def name(connection: Connection, sandbox_id: str, ids: Sequence[str]) -> None:
    """Records objects that a sandbox is about to write. Refer to them in the same transaction."""
    await connection.execute(
        """INSERT INTO objects (id, platform) SELECT unnest($2::text[]), coalesce((
            SELECT platform FROM workers w JOIN sandboxes s ON s.worker_id = w.id
            WHERE s.id = $1), '')""",
        sandbox_id,
        ids,
    )
    await object_keys.assign_to_sandbox(connection, sandbox_id, ids)


async def hold_new(connection: Connection, sandbox_id: str, ids: Sequence[str]) -> None:
    """Records objects that a sandbox's operation is about to write."""
    await name(connection, sandbox_id, ids)
    await connection.execute("INSERT INTO holds SELECT $1, unnest($2::text[])", sandbox_id, ids)


async def hold(connection: Connection, sandbox_id: str, object_id: str) -> None:
    try:
        await connection.execute("INSERT INTO holds VALUES ($1, $2)", sandbox_id, object_id)
    except asyncpg.ForeignKeyViolationError:
        raise RacedError from None


async def start_writing(connection: Connection, object_id: str, writer: int) -> None:
    """Records an object that is kept while `writer` lives, until `stop_writing`."""
    await connection.execute(
        """WITH new AS (INSERT INTO objects (id, writer) VALUES ($1, $2) RETURNING id)
        INSERT INTO released_objects SELECT id FROM new""",
        object_id,
        writer,
    )


async def stop_writing(connection: Connection, object_id: str) -> None:
    await connection.execute("UPDATE objects SET writer = NULL WHERE id = $1", object_id)


async def platform(connection: Connection, object_id: str, worker_id: str | None = None) -> str:
    """That of a snapshot or, of one that is yet to be written, that of its writer."""
    found: str = await connection.fetchval(
        """SELECT coalesce((SELECT platform FROM objects WHERE id = $1),
            (SELECT platform FROM workers WHERE id = $2), '')""",
        object_id,
        worker_id,
    )
    return found


async def describe(
    connection: Connection, object_id: str, stored_bytes: int, mounts: tuple[Mount, ...]
) -> None:
    query = "UPDATE objects SET stored_bytes = $2, mounts = $3 WHERE id = $1"
    await connection.execute(query, object_id, stored_bytes, MOUNTS.dump_json(mounts).decode())


async def pause_gc(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """No object becomes garbage until this session ends."""
    await connection.execute(f"SELECT pg_advisory_lock({_BACKUP_LOCK})")


async def keep_for_rewrite(connection: Connection, object_id: str) -> bool:
    """Until the transaction ends it stays, and no backup begins. False if it is gone."""
    await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    if not await connection.fetchval(f"SELECT pg_try_advisory_xact_lock_shared({_BACKUP_LOCK})"):
        raise CaissonError(Reason.WRONG_STATE, "A backup is being taken. Try again when it ends.")
    query = "SELECT true FROM objects WHERE id = $1 FOR KEY SHARE"
    return bool(await connection.fetchval(query, object_id))


async def mark_garbage(connection: Connection, limit: int) -> int:
    """Turns released objects that nothing needs into garbage. Call it in a transaction."""
    if not await connection.fetchval(f"SELECT pg_try_advisory_xact_lock_shared({_BACKUP_LOCK})"):
        return 0
    rows = await connection.fetch(
        """SELECT id FROM objects WHERE id IN (SELECT object_id FROM released_objects)
            AND (writer IS NULL OR has_died(writer) OR create_time < now() - interval '1 day')
        LIMIT $1 FOR UPDATE SKIP LOCKED""",
        limit,
    )
    if ids := [row["id"] for row in rows]:
        await connection.execute("DELETE FROM released_objects WHERE object_id = ANY($1)", ids)
        await connection.execute(
            """WITH gone AS (
                DELETE FROM objects o WHERE id = ANY($1)
                    AND NOT EXISTS (SELECT FROM holds WHERE object_id = o.id)
                    AND NOT EXISTS (SELECT FROM sandboxes WHERE image_id = o.id)
                    AND NOT EXISTS (SELECT FROM snapshots WHERE image_id = o.id)
                    AND NOT EXISTS (SELECT FROM builds WHERE object_id = o.id)
                    AND NOT EXISTS (SELECT FROM volumes WHERE revision_id = o.id)
                    AND NOT EXISTS (SELECT FROM attachments WHERE revision_id = o.id)
                    AND NOT EXISTS (SELECT FROM starts WHERE image_id = o.id)
                    AND NOT EXISTS (SELECT FROM checkpoints WHERE image_id = o.id)
                    AND NOT EXISTS (SELECT FROM checkpoint_attempts WHERE object_id = o.id)
                    AND NOT EXISTS (SELECT FROM responses WHERE object_id = o.id)
                RETURNING id)
            INSERT INTO garbage SELECT id FROM gone""",
            ids,
        )
    return len(ids)


async def garbage(connection: Connection, limit: int) -> list[str]:
    return [row[0] for row in await connection.fetch("SELECT * FROM garbage LIMIT $1", limit)]


async def forget_garbage(connection: Connection, ids: Sequence[str]) -> None:
    await connection.execute("DELETE FROM garbage WHERE object_id = ANY($1)", ids)
