"""The audit log's rows and its two ends."""

from collections.abc import Sequence
from typing import Any

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import tenant_of
from caisson_vault.db import audit_gaps, within_sql
from caisson_vault.model.audit_bounds import Category
from caisson_vault.model.hash_chain import Gap, Position, Row, first_of
from caisson_vault.model.pending_batches import Progress

# As the index `audit_by_tenant` spells it.
TENANT = "split_part(scope, '/', 1)"
# By chance, or a database that has lost commits would come to a version again, in another state.
_STEP = "(1 + floor(random() * 2 ^ 24))::bigint"
_APPEND = f"""
    WITH recorded AS (
        INSERT INTO audit (sequence, scope, sandbox_id, body, link, category)
        SELECT * FROM unnest(
            $4::bigint[], $5::text[], $6::text[], $7::bytea[], $8::bytea[], $9::smallint[])
    ), advanced AS (
        INSERT INTO audit_writers (writer, number, seal, sequence, link)
        SELECT *, $1::bigint, $2::bytea FROM unnest($10::uuid[], $11::bigint[], $12::bytea[])
        ON CONFLICT (writer) DO UPDATE SET
            number = excluded.number, seal = excluded.seal, sequence = $1, link = $2
    )
    UPDATE audit_ends SET sequence = $1, link = $2, seal = $3, versioned_sequence = $1,
        version = version + (sequence <> versioned_sequence)::integer * {_STEP}
    WHERE name = 'head'
"""


def _found(row: Any, name: str) -> Any:
    if row is None:
        raise CaissonError(
            Reason.INTERNAL, f"The audit log's {name} was removed from the database. Restore it."
        )
    return row


async def end(connection: Connection, name: str) -> tuple[Position, bytes]:
    """The `start` or the `head`, and its seal."""
    query = "SELECT sequence, link, seal FROM audit_ends WHERE name = $1"
    sequence, link, seal = _found(await connection.fetchrow(query, name), name)
    return Position(sequence, link), seal


async def lock_head(connection: Connection) -> tuple[Position, bytes, int]:
    """Gives its seal, and the newest record's sequence from before any wait for the lock."""
    # FOR UPDATE would hold off `hold_version` too.
    query = """
        UPDATE audit_ends SET version = version WHERE name = 'head'
        RETURNING sequence, link, seal, (SELECT coalesce(max(sequence), 0) FROM audit)
    """
    sequence, link, seal, newest = _found(await connection.fetchrow(query), "head")
    return Position(sequence, link), seal, newest


async def raise_version(connection: Connection) -> None:
    """Waits for all who hold the version, and holds off others until the transaction ends."""
    await connection.execute(
        f"""
        UPDATE audit_ends SET version = version + {_STEP} WHERE name = 'head'
        RETURNING pg_advisory_xact_lock(hashtext('vault version'))
        """
    )


async def set_end(connection: Connection, name: str, position: Position, seal: bytes) -> None:
    query = "UPDATE audit_ends SET sequence = $2, link = $3, seal = $4 WHERE name = $1"
    await connection.execute(query, name, *position, seal)


async def cut_start(connection: Connection, position: Position, seal: bytes) -> None:
    await connection.execute("DELETE FROM audit WHERE sequence <= $1", position.sequence)
    await connection.execute("DELETE FROM audit_gaps WHERE last <= $1", position.sequence)
    await set_end(connection, "start", position, seal)


async def append(
    connection: Connection,
    head: Position,
    seal: bytes,
    new_rows: Sequence[Row],
    progress: Sequence[Progress],
) -> None:
    await connection.execute(
        _APPEND,
        *head,
        seal,
        *zip(*new_rows, strict=True),
        [each.writer for each in progress],
        [each.number for each in progress],
        [each.seal for each in progress],
    )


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
