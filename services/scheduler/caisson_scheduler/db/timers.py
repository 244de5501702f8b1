"""Timers as they are stored, and those that expire at a set time."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_scheduler.model.lifetimes import Bounds, inherited
from caisson_scheduler.model.states import State
from caisson_scheduler.model.timers import Due, Timers, expiry_action

# After this long any scheduler acts on a timer, in case the one whose it is has hung.
_OVERDUE_SECONDS = 10


class Shard(NamedTuple):
    """One of several equal parts of the timers."""

    part: int
    parts: int


class Expiring(NamedTuple):
    # A sandbox's lifetime and its deadline differ in this, so that one may fail without the other.
    name: str
    id: str
    version: int
    worker_id: str | None
    stores_volumes: bool
    seconds_left: float
    due: Due


@lru_cache(1024)
def parse_timers(stored: str) -> Timers:
    """Each round reads those of every sandbox that has a VM, and most are alike."""
    return Timers(**json.loads(stored))


async def bounds(connection: Connection, scope: str) -> Bounds:
    rows = await connection.fetch(
        """SELECT coalesce(default_lifetime_seconds, 0), coalesce(max_lifetime_seconds, 0), scope
        FROM accounts WHERE scope = ANY(lineage($1)) ORDER BY scope""",
        scope,
    )
    return inherited(Bounds(*row) for row in rows)


async def expiring(
    connection: Connection, within_seconds: float, shard: Shard, skip: Sequence[str], limit: int
) -> list[Expiring]:
    """The earliest first, but for those whose name is in `skip`."""
    rows = await connection.fetch(
        f"""SELECT CASE WHEN wake_after_start AND preempted <> '' THEN 'running' ELSE state END,
            timers, at_deadline, id || at_deadline, id, turn, worker_id,
            mounts @> '[{{"read_only": false}}]', extract(epoch FROM expire_time - now())::float8
        FROM sandboxes, LATERAL (
            SELECT nullif((timers ->> 'lifetime_seconds')::bigint, 0) * interval '1 s'
        ) AS l (lifetime), LATERAL (
            SELECT coalesce(expire_time = deadline, false)
                AND coalesce(coalesce(lifetime_start, create_time) + lifetime > now(), true)
        ) AS d (at_deadline)
        WHERE expire_time <= now() + make_interval(secs => $1) AND owner IS NULL
            AND (abs(hashtext(id) % $3) = $2
                OR expire_time < now() - interval '{_OVERDUE_SECONDS} s')
            AND id || at_deadline NOT IN (SELECT unnest($4::text[]))
        ORDER BY expire_time LIMIT $5""",
        within_seconds,
        *shard,
        skip,
        limit,
    )
    return [
        Expiring._make((*rest, expiry_action(State(state), parse_timers(timers), late)))
        for state, timers, late, *rest in rows
    ]
