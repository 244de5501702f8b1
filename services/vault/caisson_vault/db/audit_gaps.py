"""The gaps that stand in the chain for removed records."""

from collections.abc import Sequence
from typing import Any

from caisson_lib.database import Connection
from caisson_vault.model.hash_chain import Gap, Position, Row


def _gap(row: Any) -> Gap:
    after, last = Position(row["after"], row["after_link"]), Position(row["last"], row["last_link"])
    return Gap(after, last, row["seal"])


async def between(connection: Connection, after: int, before: int) -> list[Gap]:
    query = "SELECT * FROM audit_gaps WHERE after >= $1 AND after < $2"
    return list(map(_gap, await connection.fetch(query, after, before)))


async def covering(connection: Connection, sequence: int) -> Gap | None:
    query = "SELECT * FROM audit_gaps WHERE last >= $1 ORDER BY last LIMIT 1"
    row = await connection.fetchrow(query, sequence)
    return _gap(row) if row and row["after"] < sequence else None


async def beside(connection: Connection, sequences: list[int]) -> list[Gap]:
    """Those that end just before one of the records, or begin just after."""
    query = "SELECT * FROM audit_gaps WHERE after = ANY($1) OR last = ANY($2)"
    rows = await connection.fetch(query, sequences, [sequence - 1 for sequence in sequences])
    return list(map(_gap, rows))


async def with_predecessors(
    connection: Connection, sequences: list[int]
) -> list[tuple[Position, Row]]:
    """Each row that is still there, with the position that the log has just before it."""
    rows = await connection.fetch(
        """
        SELECT coalesce(
                (SELECT link FROM audit WHERE sequence = this.sequence - 1),
                (SELECT last_link FROM audit_gaps WHERE last = this.sequence - 1),
                (SELECT link FROM audit_ends WHERE name = 'start')),
            sequence, scope, sandbox_id, body, link, category
        FROM audit this WHERE sequence = ANY($1) ORDER BY sequence
        """,
        sequences,
    )
    return [(Position(row[0] - 1, link), Row(*row)) for link, *row in rows]


async def replace(connection: Connection, sequences: list[int], gaps: Sequence[Gap]) -> None:
    """Puts the gaps in place of the records, and of the shorter gaps that they take in."""
    if not gaps:
        return
    await connection.execute(
        """
        WITH removed AS (DELETE FROM audit WHERE sequence = ANY($1))
        DELETE FROM audit_gaps USING unnest($2::bigint[], $3::bigint[]) AS new (low, high)
        WHERE after >= low AND after < high
        """,
        *(sequences, [gap.after.sequence for gap in gaps], [gap.last.sequence for gap in gaps]),
    )
    await connection.execute(
        """
        INSERT INTO audit_gaps
        SELECT * FROM unnest($1::bigint[], $2::bytea[], $3::bigint[], $4::bytea[], $5::bytea[])
        """,
        *zip(*((*gap.after, *gap.last, gap.seal) for gap in gaps), strict=True),
    )
