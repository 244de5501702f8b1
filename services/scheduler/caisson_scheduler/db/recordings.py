"""Recordings, and their responses. Each response is an object, which a claim names beforehand."""

from collections.abc import Sequence
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.policy.rules import parse_recording_name
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.recording_pb2 import Recording
from caisson_scheduler.db import lookup
from caisson_scheduler.model.ids import new_id
from caisson_scheduler.model.paging import Page

_CLAIM_END = "now() + interval '30 seconds'"
# For a response's manifest and rows, so that empty ones are not free.
_OVERHEAD_BYTES = 4096


class Use(NamedTuple):
    """The recordings of one sandbox. Either name may be empty."""

    scope: str
    record: str
    replay: str

    @classmethod
    def of(cls, scope: str, policy: Policy) -> "Use":
        names = (name and parse_recording_name(name) for name in (policy.record, policy.replay))
        return cls(scope, *names)


class Found(NamedTuple):
    object_id: str
    stored: bool


async def prepare(connection: Connection, use: Use) -> None:
    """Makes the one to record in. Any other must exist, so that a mistyped name shows at once."""
    query = "SELECT true FROM recordings WHERE name = $1 AND scope = $2"
    if use.replay not in ("", use.record) and not await connection.fetchval(
        query, use.replay, use.scope
    ):
        raise CaissonError(
            Reason.NOT_FOUND,
            f"Scope {use.scope or '/'} has no recording {use.replay!r} to replay. Make it with "
            f"`--record {use.replay}`, or see `caisson recording ls`.",
        )
    if use.record:
        await _lock_or_make(connection, use)


async def use_of(connection: Connection, sandbox_id: str, worker_id: str) -> Use:
    row = await connection.fetchrow(
        "SELECT scope, policy FROM sandboxes WHERE id = $1 AND worker_id = $2 AND state <> 'lost'",
        sandbox_id,
        worker_id,
    )
    if not row:
        raise CaissonError(
            Reason.PERMISSION_DENIED, f"Sandbox {sandbox_id} is not on worker {worker_id}."
        )
    return Use.of(row["scope"], Policy.FromString(row["policy"]))


async def find(connection: Connection, use: Use, keys: Sequence[bytes]) -> Found | None:
    row = await connection.fetchrow(
        """SELECT object_id, claimed_until IS NULL
        FROM recordings r JOIN responses ON recording_id = r.id
        WHERE name IN ($2, $3) AND scope = $1 AND key = ANY($4)
            AND (claimed_until IS NULL OR claimed_until > now())
        ORDER BY claimed_until IS NULL DESC, name = $3 DESC, array_position($4, key) LIMIT 1""",
        *(*use, keys),
    )
    return Found(*row) if row else None


async def claim(connection: Connection, use: Use, key: bytes, sandbox_id: str) -> str | None:
    """Gives the object to write, unless another came first. Call it in a transaction."""
    recording_id = await _lock_or_make(connection, use)
    this = "FROM responses WHERE recording_id = $1 AND key = $2"
    await connection.execute(f"DELETE {this} AND claimed_until <= now()", recording_id, key)
    object_id: str | None = await connection.fetchval(
        f"""WITH new AS (
            INSERT INTO objects (id, tenant, plain) SELECT $3, tenant_of($4), false
            WHERE NOT EXISTS (SELECT {this}) RETURNING id)
        INSERT INTO responses SELECT $1, $2, id, $5, $6, {_CLAIM_END} FROM new
        RETURNING object_id""",
        *(recording_id, key, new_id(), use.scope, _OVERHEAD_BYTES, sandbox_id),
    )
    return object_id


async def renew(
    connection: Connection, object_id: str, sandbox_id: str, size_bytes: int, stored: bool
) -> None:
    """Call it in a transaction."""
    await _lock_holder(connection, object_id)
    if not await connection.fetchval(
        f"""UPDATE responses SET size_bytes = greatest(size_bytes, $3),
            claimed_until = CASE WHEN NOT $4 THEN {_CLAIM_END} END
        WHERE object_id = $1 AND sandbox_id = $2 AND claimed_until > now() RETURNING true""",
        *(object_id, sandbox_id, size_bytes + _OVERHEAD_BYTES, stored),
    ):
        raise CaissonError(
            Reason.NOT_FOUND, "The recording was deleted, or the claim on this response lapsed."
        )


async def give_up(connection: Connection, object_id: str, sandbox_id: str) -> None:
    """Call it in a transaction."""
    await _lock_holder(connection, object_id)
    await connection.execute(
        """DELETE FROM responses
        WHERE object_id = $1 AND sandbox_id = $2 AND claimed_until IS NOT NULL""",
        object_id,
        sandbox_id,
    )


async def drop_lapsed(connection: Connection) -> None:
    await connection.execute(
        """DELETE FROM responses WHERE claimed_until <= now() AND recording_id IN (
            SELECT id FROM recordings
            WHERE id IN (SELECT recording_id FROM responses WHERE claimed_until <= now())
            FOR UPDATE SKIP LOCKED)"""
    )


async def page(connection: Connection, scope: str, wanted: Page) -> list[tuple[int, Recording]]:
    rows = await connection.fetch(
        """SELECT * FROM recordings WHERE position < $1 AND in_scope(scope, $2)
        ORDER BY position DESC LIMIT $3""",
        *(wanted.before, scope, wanted.limit),
    )
    return [(fields.pop("position"), Recording(**fields)) for fields in map(dict, rows)]


async def delete(connection: Connection, name: str, visible: str) -> None:
    select = "SELECT * FROM recordings"
    row = await lookup.find(connection, "recording", select, name.strip().lower(), visible, ())
    if not row:
        raise CaissonError(
            Reason.NOT_FOUND, f"There is no recording {name[:128]!r}. See `caisson recording ls`."
        )
    await connection.execute("DELETE FROM recordings WHERE id = $1", row["id"])


async def _lock_or_make(connection: Connection, use: Use) -> str:
    recording_id: str = await connection.fetchval(
        """INSERT INTO recordings (id, name, scope) VALUES ($1, $2, $3)
        ON CONFLICT (name, scope) DO UPDATE SET responses = recordings.responses RETURNING id""",
        *(new_id(), use.record, use.scope),
    )
    return recording_id


async def _lock_holder(connection: Connection, object_id: str) -> None:
    await connection.execute(
        """SELECT FROM recordings
        WHERE id = (SELECT recording_id FROM responses WHERE object_id = $1) FOR NO KEY UPDATE""",
        object_id,
    )
