"""Each sandbox's checkpoint, the attempts at its next, and its recovery."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_scheduler.db.sandboxes import MOUNTS
from caisson_scheduler.model.checkpoints import Verdict
from caisson_scheduler.model.drift import HELD, WAITS_FOR_DISK, WAITS_FOR_STORE
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.records import Sandbox

_STOPPED = (WAITS_FOR_DISK, HELD)
_DUE_TIME = """coalesce(c.due_time,
    coalesce(c.record_time, s.create_time) + s.checkpoint_seconds * interval '1 s')"""
_DUE = f"""s.checkpoint_seconds > 0 AND s.state IN ('running', 'paused') AND s.owner IS NULL
    AND {_DUE_TIME} <= now() AND s.state_reason <> ALL($2)
    AND NOT starts_with(s.state_reason, $3)
    AND NOT (SELECT quiesced FROM fleet)"""
_BOTH = "sandboxes s LEFT JOIN checkpoints c ON c.sandbox_id = s.id"


class Attempt(NamedTuple):
    object_id: str
    # The VM has saved nothing since its checkpoint, so its "unchanged" would be about that.
    only_if_changed: bool
    failures: int


async def due(connection: Connection, worker_ids: Sequence[str]) -> list[tuple[str, str, str]]:
    """The id, worker and scope of each sandbox that is due a checkpoint, the most overdue first."""
    rows = await connection.fetch(
        f"""SELECT s.id, s.worker_id, s.scope FROM {_BOTH}
        WHERE s.worker_id = ANY($1) AND {_DUE} ORDER BY {_DUE_TIME}""",
        *(worker_ids, _STOPPED, WAITS_FOR_STORE),
    )
    return [(sandbox_id, worker_id, scope) for sandbox_id, worker_id, scope in rows]


async def is_due(connection: Connection, sandbox_id: str) -> bool:
    query = f"SELECT true FROM {_BOTH} WHERE s.id = $1 AND {_DUE}"
    return bool(await connection.fetchval(query, sandbox_id, _STOPPED, WAITS_FOR_STORE))


async def begin(connection: Connection, sandbox: Sandbox, object_id: str) -> Attempt:
    """Holds the object until its worker is known to have stopped writing it."""
    before = await connection.fetchrow(
        """SELECT coalesce(last_save_id = image_id, false), failures FROM checkpoints
        WHERE sandbox_id = $1""",
        sandbox.id,
    )
    await connection.execute(
        """WITH held AS (INSERT INTO checkpoint_attempts (object_id, sandbox_id) VALUES ($3, $1))
        INSERT INTO checkpoints (sandbox_id, epoch, last_save_id, record_time)
        VALUES ($1, $2, $3, $4) ON CONFLICT (sandbox_id) DO UPDATE SET last_save_id = $3""",
        *(sandbox.id, sandbox.epoch, object_id, sandbox.create_time),
    )
    return Attempt(object_id, *(before or (False, 0)))


async def may_end(connection: Connection, sandbox: Sandbox, attempt: Attempt) -> bool:
    """Locks the sandbox. False if its VM has gone, or has been asked for another save since."""
    alive = await connection.fetchval(
        """SELECT epoch = $2 AND state IN ('running', 'paused') FROM sandboxes WHERE id = $1
        FOR NO KEY UPDATE""",
        *(sandbox.id, sandbox.epoch),
    )
    query = "SELECT last_save_id = $2 FROM checkpoints WHERE sandbox_id = $1"
    return bool(alive and await connection.fetchval(query, sandbox.id, attempt.object_id))


async def commit(connection: Connection, sandbox: Sandbox, attempt: Attempt, stored: bool) -> None:
    """If nothing was stored, the checkpoint that it has is as good as a new one."""
    await connection.execute(
        """UPDATE checkpoints SET time = (SELECT create_time FROM objects WHERE id = $2),
            image_id = CASE WHEN $3 THEN $2 ELSE image_id END,
            last_save_id = CASE WHEN $3 THEN $2 ELSE image_id END,
            mounts = CASE WHEN $3 THEN $4 ELSE mounts END, cold = cold AND NOT $3,
            record_time = now(), due_time = NULL, failures = 0
        WHERE sandbox_id = $1""",
        *(sandbox.id, attempt.object_id, stored, MOUNTS.dump_json(sandbox.mounts).decode()),
    )


async def release(connection: Connection, sandbox_id: str, attempt: Attempt) -> None:
    """Once a worker has answered it. A worker saves a VM once at a time, so earlier ones go too."""
    await connection.execute(
        """DELETE FROM checkpoint_attempts WHERE sandbox_id = $1
            AND position <= (SELECT position FROM checkpoint_attempts WHERE object_id = $2)""",
        *(sandbox_id, attempt.object_id),
    )


async def note_other_save(connection: Connection, sandbox_id: str) -> None:
    query = "UPDATE checkpoints SET last_save_id = '' WHERE sandbox_id = $1"
    await connection.execute(query, sandbox_id)


async def adopt(connection: Connection, sandbox: Sandbox, object_id: str) -> None:
    """Makes what a snapshot or a fork has just stored the checkpoint."""
    await connection.execute(
        """INSERT INTO checkpoints (sandbox_id, epoch, image_id, mounts, time, record_time)
        SELECT $1, $2, id, mounts, create_time, now() FROM objects WHERE id = $3
        ON CONFLICT (sandbox_id) DO UPDATE SET image_id = $3, mounts = excluded.mounts,
            cold = false, time = excluded.time, record_time = now(), due_time = NULL,
            failures = 0""",
        *(sandbox.id, sandbox.epoch, object_id),
    )


async def start_from(
    connection: Connection,
    sandbox: Sandbox,
    object_id: str,
    extra: Sequence[Mount],
    cold: bool,
    recovered: bool,
) -> None:
    """Makes what a new VM has started from its checkpoint. Only a recovery adds to a crash loop."""
    paths = {mount.path for mount in extra}
    held = MOUNTS.dump_json(tuple(m for m in sandbox.mounts if m.path not in paths)).decode()
    await connection.execute(
        """INSERT INTO checkpoints AS c (
            sandbox_id, epoch, image_id, mounts, cold, last_save_id, record_time)
        SELECT id, $2, $3, $4, $5, $6, now() FROM sandboxes WHERE id = $1 FOR NO KEY UPDATE
        ON CONFLICT (sandbox_id) DO UPDATE SET epoch = $2, image_id = $3, mounts = $4, cold = $5,
            last_save_id = $6, time = now(), record_time = now(), due_time = NULL, failures = 0,
            recovering = false, losses = CASE WHEN $7 THEN c.losses ELSE 0 END""",
        *(sandbox.id, sandbox.epoch, object_id, held, cold),
        *("" if cold or extra else object_id, recovered),
    )


async def hasten(connection: Connection, sandbox_id: str, seconds: float) -> None:
    await connection.execute(
        f"""UPDATE checkpoints c SET due_time = least({_DUE_TIME}, now() + $2 * interval '1 s')
        FROM sandboxes s WHERE s.id = $1 AND c.sandbox_id = $1""",
        *(sandbox_id, seconds),
    )


async def postpone(connection: Connection, sandbox_id: str, seconds: float, counts: bool) -> None:
    """After a checkpoint or a recovery has failed."""
    await connection.execute(
        """UPDATE checkpoints SET due_time = now() + $2 * interval '1 s',
            failures = failures + $3::boolean::integer
        WHERE sandbox_id = $1""",
        *(sandbox_id, seconds, counts),
    )


async def note_loss(
    connection: Connection, sandbox_id: str, verdict: Verdict, paused: bool
) -> None:
    await connection.execute(
        """UPDATE checkpoints SET loss_time = now(), due_time = now(), failures = 0,
            faults = 0, salvage_id = '', recovering = $2, losses = $3, paused = $4
        WHERE sandbox_id = $1""",
        *(sandbox_id, verdict.recovers, verdict.losses, paused),
    )


async def note_salvage(connection: Connection, sandbox_id: str, snapshot_id: str) -> None:
    query = "UPDATE checkpoints SET salvage_id = $2 WHERE sandbox_id = $1"
    await connection.execute(query, sandbox_id, snapshot_id)


async def note_faults(connection: Connection, sandbox_id: str, faults: int) -> None:
    query = "UPDATE checkpoints SET faults = $2 WHERE sandbox_id = $1"
    await connection.execute(query, sandbox_id, faults)


async def give_up(connection: Connection, sandbox_id: str) -> None:
    query = "UPDATE checkpoints SET recovering = false WHERE sandbox_id = $1"
    await connection.execute(query, sandbox_id)


async def to_recover(connection: Connection) -> list[tuple[str, int, str]]:
    """The id, version and last worker of each lost sandbox whose recovery is due."""
    rows = await connection.fetch(
        """SELECT s.id, turn, last_worker_id FROM checkpoints JOIN sandboxes s ON s.id = sandbox_id
        WHERE recovering AND due_time <= now() AND state = 'lost' AND owner IS NULL
            AND (expire_time IS NULL OR expire_time > now()) AND NOT (SELECT quiesced FROM fleet)
        ORDER BY due_time LIMIT 1000"""
    )
    return [(sandbox_id, version, worker_id) for sandbox_id, version, worker_id in rows]
