"""The batches of records that wait to be chained, and the changes that are committed with them."""

from collections.abc import Collection
from typing import NamedTuple
from uuid import UUID

from caisson_lib.database import Connection
from caisson_vault.model.hash_chain import Position
from caisson_vault.model.pending_batches import Batch, Progress

PAGE_BATCHES = 2000
_PAGE_BYTES = 4 << 20


class Change(NamedTuple):
    """A call of an SQL function that makes a change and gives true, or makes none."""

    function: str
    arguments: tuple[object, ...]
    # Whether others want its rows. They then see it before it is durable, so whoever has read them
    # must commit something before answering.
    contended: bool = False

    def sql(self) -> str:
        return f"{self.function}({', '.join(f'${n + 1}' for n in range(len(self.arguments)))})"


async def apply(connection: Connection, change: Change) -> bool:
    return bool(await connection.fetchval(f"SELECT {change.sql()}", *change.arguments))


async def commit(connection: Connection, version: int, change: Change, batch: Batch) -> bool:
    """Both or neither, in one statement, so that no lock is held across a round trip."""
    n = len(change.arguments)
    done = f"""
        CASE WHEN NOT hold_version(${n + 1}) THEN false WHEN NOT {change.sql()} THEN false
            ELSE add_batch(${n + 2}, ${n + 3}, ${n + 4}, ${n + 5}) END
    """
    query = f"CALL unlock_then_sync({done})" if change.contended else f"SELECT {done}"
    return bool(await connection.fetchval(query, *change.arguments, version, *batch))


async def any_waiting(connection: Connection) -> bool:
    return await connection.fetchval("SELECT min(position) FROM audit_pending") is not None


async def take_oldest(connection: Connection) -> tuple[list[Batch], bool]:
    """Removes a page of batches. Gives them in order, and whether more are waiting."""
    rows = await connection.fetch(
        """
        WITH oldest AS (
            SELECT position, row_number() OVER run AS place,
                sum(length(body)) OVER run - length(body) AS bytes_before
            FROM (SELECT position, body FROM audit_pending ORDER BY position LIMIT $1 + 1) _
            WINDOW run AS (ORDER BY position)
        ), taken AS (
            DELETE FROM audit_pending WHERE position = ANY(ARRAY(
                SELECT position FROM oldest WHERE place <= $1 AND bytes_before < $2))
            RETURNING *
        )
        SELECT writer, number, body, seal, (SELECT count(*) FROM oldest) FROM taken
        ORDER BY position
        """,
        *(PAGE_BATCHES, _PAGE_BYTES),
    )
    return [Batch(*row[:4]) for row in rows], bool(rows) and rows[0][4] > len(rows)


async def progress(connection: Connection, writers: Collection[UUID]) -> list[Progress]:
    """`audit.append` writes it with the records."""
    query = "SELECT writer, number, sequence, link, seal FROM audit_writers WHERE writer = ANY($1)"
    return [
        Progress(writer, number, Position(sequence, link), seal)
        for writer, number, sequence, link, seal in await connection.fetch(query, list(writers))
    ]
