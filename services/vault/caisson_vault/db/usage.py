"""What uses of secrets are decided by, their meters, and how much of each spool is in the log."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_vault.db.audit_pending import Change
from caisson_vault.db.grants import IS_HELD
from caisson_vault.model.limits import Meter
from caisson_vault.model.usage_limiter import NO_VERSION, MeterKey, SpoolKey, UsageUpdate

# A gateway empties its spools in order, so only a late copy of a call can name an old one.
_KEPT_SPOOLS = 16


class HeldSecret(NamedTuple):
    name: str
    id: int
    revision: int
    rate: str
    budget: int | None


class ScopeLimit(NamedTuple):
    id: int
    scope: str
    secret: str
    per_sandbox: bool
    rate: str
    budget: int | None


class LimitedGrant(NamedTuple):
    """With the secrets that it can use, and the limits of its scope and those above."""

    revision: int
    scope: str
    worker_id: str
    secrets: list[HeldSecret]
    limits: list[ScopeLimit]


class LoadedGrants(NamedTuple):
    version: int
    # None for a sandbox that has none.
    by_sandbox: dict[str, LimitedGrant | None]


async def grants(connection: Connection, sandbox_ids: Collection[str]) -> LoadedGrants:
    rows = await connection.fetch(
        f"""
        SELECT audit_ends.version, sandbox_id, grants.xmin, scope, worker_id,
            ARRAY(
                SELECT (secrets.name, id, revision, rate, budget)
                FROM granted_secrets granted JOIN secrets ON {IS_HELD}
                WHERE granted.sandbox_id = grants.sandbox_id AND worker_id <> ''),
            ARRAY(
                SELECT (id, scope, secret, per_sandbox, rate, budget) FROM limits
                WHERE scope = ANY(ARRAY(
                    SELECT array_to_string(names[1:depth], '/')
                    FROM string_to_array(grants.scope, '/') AS names,
                        generate_series(0, cardinality(names)) AS depth))
                ORDER BY secret, per_sandbox)
        FROM audit_ends LEFT JOIN grants ON sandbox_id = ANY($1) WHERE name = 'head'
        """,
        list(sandbox_ids),
    )
    found: dict[str, LimitedGrant | None] = dict.fromkeys(sandbox_ids)
    for _, sandbox_id, revision, scope, worker_id, held, above in rows:
        if sandbox_id is not None:
            secrets, limits = [HeldSecret(*r) for r in held], [ScopeLimit(*r) for r in above]
            found[sandbox_id] = LimitedGrant(revision, scope, worker_id, secrets, limits)
    return LoadedGrants(rows[0][0] if rows else NO_VERSION, found)


async def meters(connection: Connection, keys: Collection[MeterKey]) -> dict[MeterKey, Meter]:
    rows = await connection.fetch(
        """
        SELECT owner, sandbox_id, uses, slice_times, slice_counts
        FROM meters JOIN unnest($1::bigint[], $2::text[]) AS wanted (owner, sandbox_id)
        USING (owner, sandbox_id)
        """,
        *zip(*keys, strict=True),
    )
    return {(owner, sandbox_id): Meter(*counts) for owner, sandbox_id, *counts in rows}


async def delivered(connection: Connection, keys: Collection[SpoolKey]) -> dict[SpoolKey, int]:
    rows = await connection.fetch(
        """
        SELECT worker_id, id, coalesce(delivered, 0)
        FROM unnest($1::text[], $2::text[]) AS asked (worker_id, id)
        LEFT JOIN spools USING (worker_id, id)
        """,
        *zip(*keys, strict=True),
    )
    return {(worker_id, spool_id): number for worker_id, spool_id, number in rows}


def count(update: UsageUpdate, now: float) -> Change:
    spools = [(*key, *numbers) for key, numbers in update.spools.items()]
    meters = [
        (*key, uses, bound.budget, *(bound.rate or (None, None)))
        for key, (bound, uses) in update.uses.items()
    ]
    columns = *_columns([*update.grants.items()], 2), *_columns(spools, 4), *_columns(meters, 6)
    return Change("count_uses", (*columns, now), contended=True)


def _columns(rows: Sequence[tuple[object, ...]], width: int) -> list[tuple[object, ...]]:
    """Sorted by their keys, which is the order in which every replica locks them."""
    return list(zip(*sorted(rows), strict=True)) or [()] * width


async def forget_old_spools(connection: Connection) -> None:
    await connection.execute(
        """
        DELETE FROM spools USING (
            SELECT worker_id, id, rank() OVER (PARTITION BY worker_id ORDER BY created_at DESC)
            FROM spools) ranked
        WHERE (spools.worker_id, spools.id) = (ranked.worker_id, ranked.id) AND rank > $1
        """,
        _KEPT_SPOOLS,
    )
