"""The variables and build logs that an earlier release stored unencrypted."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.database import Connection
from caisson_scheduler.model.records import StoredEnv

ENV_TABLES = ("sandboxes", "snapshots")
# As the partial indexes spell them.
_PLAIN_ENV = "jsonb_typeof(env) = 'object' AND env <> '{}'"
_PLAIN_LINE = r"substr(line, 1, 1) <> '\x01'"


class PlainEnv(NamedTuple):
    id: str
    scope: str
    env: dict[str, str]


class PlainLines(NamedTuple):
    build_id: str
    scope: str
    by_number: dict[int, bytes]


async def envs(connection: Connection, table: str, limit: int) -> list[PlainEnv]:
    query = f"SELECT id, scope, env FROM {table} WHERE {_PLAIN_ENV} LIMIT $1"
    return [PlainEnv(r[0], r[1], json.loads(r[2])) for r in await connection.fetch(query, limit)]


async def replace_env(connection: Connection, table: str, row_id: str, env: StoredEnv) -> None:
    query = f"UPDATE {table} SET env = $2 WHERE id = $1 AND {_PLAIN_ENV}"
    await connection.execute(query, row_id, json.dumps(env))


async def lines(connection: Connection, limit: int) -> PlainLines | None:
    """Some of one build's."""
    rows = await connection.fetch(
        f"""SELECT build_id, payer, number, line FROM build_lines JOIN builds ON id = build_id
        WHERE {_PLAIN_LINE} AND id = (SELECT build_id FROM build_lines WHERE {_PLAIN_LINE} LIMIT 1)
        LIMIT $1""",
        limit,
    )
    return PlainLines(rows[0][0], rows[0][1], {r[2]: r[3] for r in rows}) if rows else None


async def replace_lines(connection: Connection, plain: PlainLines, sealed: Sequence[bytes]) -> None:
    await connection.executemany(
        "UPDATE build_lines SET line = $3 WHERE build_id = $1 AND number = $2",
        [(plain.build_id, *pair) for pair in zip(plain.by_number, sealed, strict=True)],
    )
