"""Sandboxes that Caisson itself has suspended, for a stop, a drain or want of memory."""

from caisson_lib.database import Connection
from caisson_scheduler.db import RacedError
from caisson_scheduler.db.sandboxes import storable
from caisson_scheduler.model.records import Sandbox


async def to_wake(connection: Connection) -> dict[str, int]:
    """The version of each sandbox that Caisson has suspended, and is to resume by itself."""
    rows = await connection.fetch(
        """SELECT id, turn FROM sandboxes
        WHERE wake_after_start AND owner IS NULL AND NOT (SELECT quiesced FROM fleet)
            AND (expire_time IS NULL OR expire_time > now()) AND preempted IN ('', 'busy')
        ORDER BY position LIMIT 1000"""
    )
    return {row["id"]: row["turn"] for row in rows}


def _timer(name: str) -> str:
    return f"nullif((timers ->> '{name}_seconds')::bigint, 0) * interval '1 s'"


# Makes it a sandbox like one that its owner has just suspended, whose retention begins.
_STAY_SUSPENDED = f"""UPDATE sandboxes SET wake_after_start = false, preempted = '',
    turn = turn + 1, deadline = now() + {_timer("retention")}, expire_time = least(
        now() + {_timer("retention")},
        coalesce(lifetime_start, create_time) + {_timer("lifetime")})"""


async def stay_suspended(connection: Connection, sandbox_id: str) -> None:
    await connection.execute(
        f"""{_STAY_SUSPENDED}, state_reason = ''
        WHERE id = $1 AND wake_after_start AND owner IS NULL""",
        sandbox_id,
    )


async def give_up(connection: Connection, sandbox_id: str, reason: str) -> None:
    """Its retention does not begin, since its owner never meant it to be suspended."""
    await connection.execute(
        """UPDATE sandboxes SET wake_after_start = false, state_reason = $2, turn = turn + 1
        WHERE id = $1 AND wake_after_start AND preempted = '' AND owner IS NULL""",
        sandbox_id,
        storable(reason),
    )


async def end_preemptions(connection: Connection) -> None:
    """Of the sandboxes that a timer would have suspended by now."""
    await connection.execute(
        f"""{_STAY_SUSPENDED} WHERE wake_after_start AND preempted <> '' AND owner IS NULL AND (
            (timers ->> 'on_timeout' <> '0' AND deadline <= now())
            OR (preempted <> 'busy' AND update_time + {_timer("idle_suspend")} <= now()))"""
    )


async def retime_preempted(connection: Connection) -> None:
    """After Caisson was stopped, gives them the timers that they would have had with a VM."""
    which = "wake_after_start AND owner IS NULL AND (SELECT quiesced FROM fleet)"
    await connection.execute(f"{_STAY_SUSPENDED} WHERE {which} AND preempted = 'paused'")
    await connection.execute(
        f"""UPDATE sandboxes SET turn = turn + 1, update_time = now(),
            deadline = now() + {_timer("timeout")}, expire_time = least(
                CASE WHEN timers ->> 'on_timeout' = '0' THEN now() + {_timer("timeout")} END,
                coalesce(lifetime_start, create_time) + {_timer("lifetime")})
        WHERE {which} AND preempted <> ''"""
    )


async def stay_paused(connection: Connection, sandbox: Sandbox) -> None:
    """Answers a pause of a preempted sandbox, which then no longer resumes by itself."""
    changed = await connection.fetchval(
        """UPDATE sandboxes SET preempted = 'paused', turn = turn + 1
        WHERE id = $1 AND turn = $2 AND owner IS NULL RETURNING true""",
        sandbox.id,
        sandbox.version,
    )
    if not changed:
        raise RacedError
