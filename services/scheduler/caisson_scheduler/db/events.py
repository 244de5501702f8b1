"""The event log. A transaction calls `record_event` in SQL, and `publish` numbers it later."""

from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_proto.api.v1.sandbox_pb2 import Event
from caisson_proto.scheduler.v1.fleet_pb2 import MemoryKillReport
from caisson_scheduler.model.records import public_state
from caisson_scheduler.model.states import State


class Range(NamedTuple):
    """Every event after `pruned`, up to and including `newest`, is in the log."""

    pruned: int
    newest: int


async def publish(connection: Connection) -> None:
    """Puts all that has been committed in the log, and wakes those who wait for it."""
    await connection.execute("SELECT publish_events()")


async def kept(connection: Connection) -> Range:
    (row,) = await connection.fetch("SELECT pruned, newest FROM event_range")
    return Range(*row)


async def between(
    connection: Connection, after: int, until: int, scope: str, sandbox_id: str, limit: int
) -> list[Event]:
    whose = "sandbox_id = $5" if sandbox_id else "$5 = ''"
    rows = await connection.fetch(
        f"""SELECT * FROM events
        WHERE sequence > $1 AND sequence <= $2 AND in_scope(scope, $3) AND {whose}
        ORDER BY sequence LIMIT $4""",
        after,
        until,
        scope,
        limit,
        sandbox_id,
    )
    return [
        Event(
            sequence=row["sequence"],
            time=row["time"],
            sandbox_id=row["sandbox_id"],
            kind=row["kind"],
            state=public_state(State(row["state"])),
            detail=row["detail"],
        )
        for row in rows
    ]


async def note(connection: Connection, sandbox_id: str, kind: str, detail: str) -> None:
    """For what happens outside any operation."""
    query = "SELECT record_event(id, scope, $2, state, $3) FROM sandboxes WHERE id = $1"
    await connection.execute(query, sandbox_id, kind, detail.replace("\0", ""))


async def note_memory_kills(connection: Connection, worker_id: str, kill: MemoryKillReport) -> None:
    """A repeat of a report has the same words, and is left out."""
    what = "a process was" if kill.count == 1 else f"{kill.count} processes were"
    await connection.execute(
        """SELECT record_event(id, scope, 'out_of_memory', state, $3) FROM sandboxes
        WHERE id = $1 AND coalesce(worker_id, $2) = $2 AND NOT EXISTS (
            SELECT FROM (SELECT sandbox_id, kind, detail FROM events
                UNION ALL SELECT sandbox_id, kind, detail FROM pending_events) AS noted
            WHERE sandbox_id = $1 AND kind = 'out_of_memory' AND detail = $3)""",
        kill.sandbox_id,
        worker_id,
        f"{what} killed for lack of memory by {kill.time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC. "
        f"To give it more: `caisson resize {kill.sandbox_id} --memory SIZE --cold`",
    )


async def prune(connection: Connection, seconds: float, limit: int) -> int:
    """Removes from the old end only, so that what is kept has no gap."""
    count: int = await connection.fetchval(
        """WITH oldest AS (SELECT sequence, time FROM events ORDER BY sequence LIMIT $2),
            gone AS (
                DELETE FROM events WHERE sequence <= (
                    SELECT max(sequence) FROM oldest
                    WHERE time < now() - make_interval(secs => $1))
                RETURNING sequence),
            moved AS (
                UPDATE event_range SET pruned = greatest(pruned, (SELECT max(sequence) FROM gone))
                WHERE EXISTS (SELECT FROM gone))
        SELECT count(*) FROM gone""",
        seconds,
        limit,
    )
    return count
