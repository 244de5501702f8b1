"""Scopes' recent API calls."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_vault.model.limits import Meter


class LockedMeter(NamedTuple):
    scope: str
    rate: str
    meter: Meter
    # By the database's clock, which all replicas share.
    time: float


async def any_rate(connection: Connection, scopes: Sequence[str]) -> bool:
    query = "SELECT true FROM scopes WHERE path = ANY($1) AND api_rate <> '' LIMIT 1"
    return bool(await connection.fetchval(query, scopes))


async def lock(connection: Connection, scopes: Sequence[str]) -> list[LockedMeter]:
    """The meters of those that have a rate, made if need be and locked from the root down."""
    rows = await connection.fetch(
        """
        INSERT INTO call_meters AS m (scope)
        SELECT path FROM scopes WHERE path = ANY($1) AND api_rate <> '' ORDER BY path
        ON CONFLICT (scope) DO UPDATE SET scope = m.scope
        RETURNING scope, (SELECT api_rate FROM scopes WHERE path = m.scope),
            slice_times, slice_counts, extract(epoch FROM clock_timestamp())::float8
        """,
        scopes,
    )
    return [
        LockedMeter(scope, rate, Meter(0, times, counts), now)
        for scope, rate, times, counts, now in rows
    ]


async def save(connection: Connection, meters: Sequence[LockedMeter]) -> None:
    await connection.executemany(
        "UPDATE call_meters SET slice_times = $2, slice_counts = $3 WHERE scope = $1",
        [(each.scope, each.meter.times, each.meter.counts) for each in meters],
    )


async def forget(connection: Connection, scope: str) -> None:
    await connection.execute("DELETE FROM call_meters WHERE scope = $1", scope)
