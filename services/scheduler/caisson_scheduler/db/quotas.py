"""Scopes' quotas and usage. Triggers charge and refuse: see `006_` and `019_` in `migrations`."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg

from caisson_lib.database import Connection
from caisson_proto.api.v1.quota_pb2 import Quota
from caisson_scheduler.model.metering import Reading

# The column of each of a quota's fields.
_COLUMNS = {
    **{name: f"max_{name}" for name in ("sandboxes", "cpus", "memory_mib", "storage_mib")},
    **{name: name for name in ("default_lifetime_seconds", "max_lifetime_seconds")},
}


class UsageRecord(NamedTuple):
    scope: str
    quota: Quota
    reading: Reading


def _reading(row: asyncpg.Record) -> Reading:
    return Reading(*(row[name] for name in Reading._fields))


def _quota(row: asyncpg.Record) -> Quota:
    return Quota(**{name: row[column] for name, column in _COLUMNS.items()})


def _parse(row: asyncpg.Record) -> UsageRecord:
    return UsageRecord(row["scope"], _quota(row), _reading(row))


async def check_storage(connection: Connection, scope: str, mebibytes: int) -> None:
    """Avoids work that the commit would refuse. It reserves nothing."""
    await connection.execute("SELECT check_quota($1, 0, 0, 0, $2)", scope, mebibytes)


async def set_quota(connection: Connection, scope: str, quota: Quota, clear: bool) -> Quota:
    limits = (getattr(quota, name) if quota.HasField(name) else None for name in _COLUMNS)  # type: ignore[arg-type]
    merged = ", ".join(
        f"{column} = coalesce(excluded.{column}, CASE WHEN NOT $2 THEN a.{column} END)"
        for column in _COLUMNS.values()
    )
    (row,) = await connection.fetch(
        f"""INSERT INTO accounts AS a (scope, {", ".join(_COLUMNS.values())})
        VALUES ($1, $3, $4, $5, $6, $7, $8)
        ON CONFLICT (scope) DO UPDATE SET {merged} RETURNING *""",
        *(scope, clear, *limits),
    )
    return _quota(row)


async def post_charges(connection: Connection) -> None:
    """Brings up to date what `get`, `page` and `before` read."""
    await connection.execute("SELECT post_charges()")


async def get(connection: Connection, scope: str) -> UsageRecord:
    row = await connection.fetchrow("SELECT * FROM accounts WHERE scope = $1", scope)
    return _parse(row) if row else UsageRecord(scope, Quota(), Reading())


async def page(connection: Connection, scope: str, start: str, limit: int) -> list[UsageRecord]:
    """From `start` on. All that is below a scope sorts before its path followed by a `0`."""
    rows = await connection.fetch(
        """SELECT * FROM accounts WHERE scope >= $2 AND scope < $3 AND in_scope(scope, $1)
        ORDER BY scope LIMIT $4""",
        *(scope, max(start, scope), f"{scope}0" if scope else "~", limit),
    )
    return [_parse(row) for row in rows]


async def effective_quotas(connection: Connection, scopes: Sequence[str]) -> list[Quota]:
    """For each scope, the least of each limit on it or above it, and the nearest default."""
    nearest = "(array_remove(array_agg({0} ORDER BY scope DESC), NULL))[1] AS {0}"
    least = ", ".join(
        ("min({0}) AS {0}" if column.startswith("max_") else nearest).format(column)
        for column in _COLUMNS.values()
    )
    rows = await connection.fetch(
        f"""SELECT q.* FROM unnest($1::text[]) WITH ORDINALITY AS wanted (path, place),
            LATERAL (SELECT {least} FROM accounts WHERE scope = ANY(lineage(path))) q
        ORDER BY place""",
        scopes,
    )
    return [_quota(row) for row in rows]


async def now(connection: Connection) -> datetime:
    """By the clock that usage is recorded with."""
    moment: datetime = await connection.fetchval("SELECT clock_timestamp()")
    return moment


async def before(
    connection: Connection, records: Sequence[UsageRecord], moment: datetime
) -> list[Reading]:
    """Each scope's last reading before a whole hour, or before a moment after it was read."""
    rows = await connection.fetch(
        """SELECT r.* FROM unnest($1::text[]) AS wanted (scope), LATERAL (
            SELECT * FROM readings WHERE scope = wanted.scope AND time < $2
            ORDER BY time DESC LIMIT 1) r""",
        [record.scope for record in records if record.reading.time >= moment],
        moment,
    )
    kept = {row["scope"]: _reading(row) for row in rows}
    return [
        reading if reading.time < moment else kept.get(scope, Reading())
        for scope, _, reading in records
    ]
