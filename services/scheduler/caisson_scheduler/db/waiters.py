"""The calls that wait for room or for a quota."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from pydantic import TypeAdapter

from caisson_lib.database import Connection
from caisson_lib.model.scopes import tenant_of
from caisson_scheduler.model.turns import Allowance, Cause, Demand, Verdict, Waiter

# Told of each arrival, so that no replica lets a newcomer pass.
CHANNEL = "caisson_queue"
# How long a place outlasts its scheduler, for the caller to repeat the call.
KEPT_SECONDS = 10

_DEMAND = TypeAdapter(Demand)
_parse_demand = lru_cache(maxsize=8192)(_DEMAND.validate_json)
_LIVE = "(expire_time IS NULL OR expire_time > now())"
_WAITED = "extract(epoch FROM now() - join_time)::float8"


class Call(NamedTuple):
    id: str
    verb: str
    sandbox_id: str = ""
    sandbox_version: int = 0
    key: bytes | None = None
    urgent: bool = False


class Place(NamedTuple):
    position: int
    join_time: datetime
    round: int | None


class Row(NamedTuple):
    waiter: Waiter
    owner: int | None
    cause: Cause | None
    # Its sandbox's version now, and whether a call with its key has been placed.
    sandbox_version: int
    is_placed: bool


class Listed(NamedTuple):
    verb: str
    scope: str
    sandbox_id: str
    demand: Demand
    cause: Cause
    ahead: int
    join_time: datetime


class Total(NamedTuple):
    calls: int = 0
    memory_mib: int = 0
    oldest_seconds: float = 0


async def count_others(connection: Connection, waiter_id: str, scope: str) -> int:
    """Of its tenant's."""
    query = f"""SELECT count(*) FROM waiters
        WHERE split_part(scope, '/', 1) = $1 AND id <> $2 AND NOT urgent AND {_LIVE}"""
    return int(await connection.fetchval(query, tenant_of(scope), waiter_id))


async def join(
    connection: Connection,
    call: Call,
    demand: Demand,
    cause: Cause | None,
    owner: int,
    seconds: float | None,
    earlier: Place | None,
) -> tuple[Place, float]:
    """Takes a place, or one that it had. Also says how long a call with its key has waited."""
    await connection.execute(f"DELETE FROM waiters WHERE id = $1 AND NOT {_LIVE}", call.id)
    (row,) = await connection.fetch(
        f"""INSERT INTO waiters AS w (id, verb, sandbox_id, sandbox_version, key, urgent, scope,
            demand, memory_mib, cause, owner, expire_time, position, join_time, round)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11,
            now() + make_interval(secs => $12::float8 + {KEPT_SECONDS}),
            coalesce($13, nextval('waiters_position_seq')), coalesce($14, now()), $15)
        ON CONFLICT (id) DO UPDATE SET owner = $11, sandbox_version = $4, demand = $8,
            memory_mib = $9, urgent = w.urgent OR $6, expire_time = excluded.expire_time,
            cause = coalesce(nullif($10, ''), w.cause)
        RETURNING position, join_time, round, CASE WHEN key = $5 THEN {_WAITED} ELSE 0 END,
            pg_notify('{CHANNEL}', '')""",
        *call,
        *(
            demand.scope,
            _DEMAND.dump_json(demand).decode(),
            demand.memory_mib,
            cause or "",
            owner,
            seconds,
        ),
        *(earlier or (None, None, None)),
    )
    return Place(row[0], row[1], row[2]), row[3]


async def load(connection: Connection) -> list[Row]:
    rows = await connection.fetch(
        f"""SELECT id, demand, position, {_WAITED}, round, urgent, owner, cause,
            coalesce((SELECT turn FROM sandboxes WHERE id = w.sandbox_id), 0),
            EXISTS (SELECT FROM requests WHERE key = w.key)
        FROM waiters w WHERE {_LIVE}"""
    )
    return [
        Row(
            Waiter(name, _parse_demand(demand), *rest),
            owner,
            Cause(cause) if cause else None,
            version,
            is_placed,
        )
        for name, demand, *rest, owner, cause, version, is_placed in rows
    ]


async def note(connection: Connection, verdicts: Mapping[str, Verdict], owner: int) -> None:
    await connection.execute(
        """UPDATE waiters w SET round = v.round, cause = coalesce(v.cause, w.cause)
        FROM unnest($1::text[], $2::bigint[], $3::text[]) AS v (id, round, cause)
        WHERE w.id = v.id AND owner = $4""",
        list(verdicts),
        [verdict.round for verdict in verdicts.values()],
        [verdict.cause for verdict in verdicts.values()],
        owner,
    )


async def remove(connection: Connection, ids: Sequence[str], owner: int) -> None:
    await connection.execute("DELETE FROM waiters WHERE id = ANY($1) AND owner = $2", ids, owner)


async def expire(connection: Connection) -> None:
    """Starts the time of those whose scheduler has died, and removes those whose time is up."""
    await connection.execute(
        f"""UPDATE waiters SET owner = NULL,
            expire_time = least(expire_time, now() + interval '{KEPT_SECONDS} s')
        WHERE id IN (SELECT id FROM waiters WHERE has_died(owner) FOR UPDATE SKIP LOCKED)"""
    )
    await connection.execute(
        f"""DELETE FROM waiters
        WHERE id IN (SELECT id FROM waiters WHERE NOT {_LIVE} FOR UPDATE SKIP LOCKED)"""
    )


async def allowances(connection: Connection, scopes: Collection[str]) -> dict[str, Allowance]:
    rows = await connection.fetch(
        """SELECT scope, ARRAY[max_sandboxes, max_cpus, max_memory_mib, max_storage_mib],
            ARRAY[sandboxes, cpus, memory_mib, storage_mib]
        FROM quota_usage WHERE scope = ANY($1)""",
        list(scopes),
    )
    return {scope: Allowance(tuple(most), tuple(held)) for scope, most, held in rows}


async def listed(
    connection: Connection, scope: str, key: bytes | None, sandbox_id: str, limit: int
) -> list[Listed]:
    """In the order of their turns. Those that have no round yet are in their tenant's own line."""
    rows = await connection.fetch(
        f"""SELECT verb, scope, sandbox_id, demand, cause, ahead, join_time FROM (
            SELECT *, row_number() OVER (
                PARTITION BY CASE WHEN round IS NULL THEN split_part(scope, '/', 1) END
                ORDER BY NOT urgent, round, position) - 1 AS ahead
            FROM waiters WHERE {_LIVE} AND cause <> '') w
        WHERE in_scope(scope, $1) AND ($2::bytea IS NULL OR key = $2) AND $3 IN ('', sandbox_id)
        ORDER BY round IS NULL, ahead, position LIMIT $4""",
        *(scope, key, sandbox_id, limit),
    )
    return [
        Listed(verb, its_scope, sandbox, _parse_demand(demand), Cause(cause), *rest)
        for verb, its_scope, sandbox, demand, cause, *rest in rows
    ]


async def totals(connection: Connection) -> dict[Cause, Total]:
    rows = await connection.fetch(
        f"""SELECT cause, count(*), sum(memory_mib)::bigint, max({_WAITED}) FROM waiters
        WHERE {_LIVE} GROUP BY cause"""
    )
    found = {row[0]: Total(*row[1:]) for row in rows}
    return {cause: found.get(cause, Total()) for cause in Cause}
