"""Finds a snapshot or a volume by its id or its name."""

from collections.abc import Sequence

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_scheduler.model.ids import is_name


async def find(
    connection: Connection, kind: str, select: str, name: str, visible: str, nearest: Sequence[str]
) -> asyncpg.Record | None:
    """By id, else the name in the nearest scope that has it, else the only match below the first.

    A key that serves several tenants may pass on one's name, which must not find another's.
    """
    if not is_name(name):
        return None
    scopes = [*nearest, visible]
    rows = await connection.fetch(
        f"""SELECT * FROM ({select}) found WHERE in_scope(scope, $2) AND (id = $1 OR (name = $1
            AND name <> '' AND (scope = ANY($3) OR in_scope(scope, ($3::text[])[1]))))
        ORDER BY id = $1 DESC, array_position($3, scope) LIMIT 2""",
        *(name, visible, scopes),
    )
    if len(rows) > 1 and rows[0]["id"] != name and rows[0]["scope"] not in scopes:
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Scopes {rows[0]['scope']!r} and {rows[1]['scope']!r} both have a {kind} named "
            f"{name!r}. Use a key of the scope that you mean.",
        )
    return rows[0] if rows else None
