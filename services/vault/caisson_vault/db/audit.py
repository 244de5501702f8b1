"""The audit log's rows and its two ends."""

from collections.abc import Sequence

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import tenant_of
from caisson_vault.db import audit_gaps, within_sql
from caisson_vault.model.audit_bounds import Category
from caisson_vault.model.hash_chain import Gap, Position, Row, first_of
from caisson_vault.model.usage_limiter import UsageUpdate

# As the index `audit_by_tenant` spells it.
TENANT = "split_part(scope, '/', 1)"
# unnest cannot take ragged arrays, so each meter's slices travel as the text of an array.
_APPEND = """
    WITH moved AS (
        UPDATE audit_ends SET sequence = $2, link = $3, seal = $4
        WHERE name = 'head' AND ($1::bytea IS NULL OR link = $1) RETURNING 1
    ), recorded AS (
        INSERT INTO audit (sequence, scope, sandbox_id, body, link, category)
        SELECT * FROM unnest(
            $5::bigint[], $6::text[], $7::text[], $8::bytea[], $9::bytea[], $10::smallint[])
        WHERE EXISTS (SELECT FROM moved)
    ), delivered AS (
        INSERT INTO spools (worker_id, id, delivered)
        SELECT * FROM unnest($16::text[], $17::text[], $18::bigint[])
        WHERE EXISTS (SELECT FROM moved)
        ON CONFLICT (worker_id, id) DO UPDATE SET delivered = excluded.delivered
    ), counted AS (
        INSERT INTO meters (owner, sandbox_id, uses, slice_times, slice_counts)
        SELECT owner, sandbox_id, uses, times::float8[], counts::bigint[]
        FROM unnest($11::bigint[], $12::text[], $13::bigint[], $14::text[], $15::text[])
            AS meter (owner, sandbox_id, uses, times, counts)
        WHERE EXISTS (SELECT FROM moved)
        ON CONFLICT (owner, sandbox_id) DO UPDATE SET
            uses = excluded.uses,
            slice_times = excluded.slice_times,
            slice_counts = excluded.slice_counts
    )
    SELECT EXISTS (SELECT FROM moved)
"""


async def end(connection: Connection, name: str, *, lock: bool = False) -> tuple[Position, bytes]:
    """The `start` or the `head`, and its seal."""
    query = "SELECT sequence, link, seal FROM audit_ends WHERE name = $1"
    row = await connection.fetchrow(f"{query} FOR UPDATE" if lock else query, name)
    if row is None:
        raise CaissonError(
            Reason.INTERNAL, f"The audit log's {name} was removed from the database. Restore it."
        )
    return Position(row[0], row[1]), row[2]


async def set_end(connection: Connection, name: str, position: Position, seal: bytes) -> None:
    query = "UPDATE audit_ends SET sequence = $2, link = $3, seal = $4 WHERE name = $1"
    await connection.execute(query, name, *position, seal)


async def cut_start(connection: Connection, position: Position, seal: bytes) -> None:
    await connection.execute("DELETE FROM audit WHERE sequence <= $1", position.sequence)
    await connection.execute("DELETE FROM audit_gaps WHERE last <= $1", position.sequence)
    await set_end(connection, "start", position, seal)


async def append(
    connection: Connection,
    expected: Position | None,
    head: Position,
    seal: bytes,
    new_rows: Sequence[Row],
    usage: UsageUpdate,
) -> bool:
    """Writes all or, if the head is not where it is expected, nothing."""
    meters, spools = usage
    moved: bool = await connection.fetchval(
        _APPEND,
        expected.link if expected else None,
        *head,
        seal,
        *zip(*new_rows, strict=True),
        [owner for owner, _ in meters],
        [sandbox_id for _, sandbox_id in meters],
        [meter.uses for meter in meters.values()],
        [_array(meter.times) for meter in meters.values()],
        [_array(meter.counts) for meter in meters.values()],
        [worker_id for worker_id, _ in spools],
        [spool_id for _, spool_id in spools],
        list(spools.values()),
    )
    return moved


def _array(numbers: Sequence[float]) -> str:
    return "{" + ",".join(map(repr, numbers)) + "}"


async def newest(connection: Connection) -> int:
    return int(await connection.fetchval("SELECT coalesce(max(sequence), 0) FROM audit"))


async def link_at(connection: Connection, sequence: int) -> bytes | None:
    query = "SELECT link FROM audit WHERE sequence = $1"
    link: bytes | None = await connection.fetchval(query, sequence)
    return link


async def any_up_to(connection: Connection, sequence: int) -> bool:
    return bool(await connection.fetchval("SELECT min(sequence) <= $1 FROM audit", sequence))


async def entries(connection: Connection, after: int, limit: int) -> list[Row | Gap]:
    """The next rows in order, with the gaps before each."""
    found = await connection.fetch(
        """
        SELECT sequence, scope, sandbox_id, body, link, category FROM audit
        WHERE sequence > $1 ORDER BY sequence LIMIT $2
        """,
        *(after, limit),
    )
    gaps = await audit_gaps.between(connection, after, found[-1][0]) if found else []
    return sorted([*(Row(*row) for row in found), *gaps], key=first_of)


async def any_in(connection: Connection, scope: str) -> bool:
    query = f"SELECT FROM audit WHERE {TENANT} = $2 AND {within_sql('scope', '$1')} LIMIT 1"
    return bool(await connection.fetch(query, scope, tenant_of(scope)))


def _matching(sandbox_id: str) -> str:
    """Two texts, so that a cached plan for one sandbox always uses its index."""
    return within_sql("scope", "$1") + (" AND sandbox_id = $2" if sandbox_id else " AND $2 = ''")


async def bodies(
    connection: Connection, scope: str, sandbox_id: str, after: int, up_to: int, limit: int
) -> list[tuple[int, bytes]]:
    found = await connection.fetch(
        f"""
        SELECT sequence, body FROM audit
        WHERE {_matching(sandbox_id)} AND sequence > $3 AND sequence <= $4
        ORDER BY sequence LIMIT $5
        """,
        *(scope, sandbox_id, after, up_to, limit),
    )
    return [(row[0], row[1]) for row in found]


async def before_last(connection: Connection, scope: str, sandbox_id: str, count: int) -> int:
    """The sequence after which only `count` matching records come."""
    sequence: int | None = await connection.fetchval(
        f"""
        SELECT sequence FROM audit WHERE {_matching(sandbox_id)}
        ORDER BY sequence DESC OFFSET $3 LIMIT 1
        """,
        *(scope, sandbox_id, count),
    )
    return sequence or 0


async def backwards(
    connection: Connection, scope: str, sandbox_id: str, after: int, before: int, limit: int
) -> list[tuple[int, bytes | None]]:
    """The newest rows between two, by whichever index is narrowest.

    Those outside the scope come too, with no body, so that `limit` bounds the work.
    """
    newest_first = "ORDER BY sequence DESC LIMIT $5"
    between = "SELECT sequence, scope, body FROM audit WHERE sequence > $3 AND sequence < $4"
    if sandbox_id:
        source = f"{between} AND sandbox_id = $2 {newest_first}"
    elif scope:
        source = f"""
            SELECT part.* FROM generate_series(0, {max(Category)}) AS wanted,
            LATERAL ({between} AND {TENANT} = $2 AND category = wanted {newest_first}) part
        """
    else:
        source = f"{between} AND $2 = '' {newest_first}"
    found = await connection.fetch(
        f"""
        SELECT sequence, CASE WHEN {within_sql("scope", "$1")} THEN body END
        FROM ({source}) found {newest_first}
        """,
        *(scope, sandbox_id or tenant_of(scope), after, before, limit),
    )
    return [(row[0], row[1]) for row in found]
