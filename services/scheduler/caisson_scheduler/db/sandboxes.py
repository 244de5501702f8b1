"""Sandboxes. `version`, `object_id` and `grant` are the columns turn, image_id and rights."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import asyncpg
from pydantic import TypeAdapter

from caisson_lib.database import Connection
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.vault.v1.grant_pb2 import Grant
from caisson_scheduler.db import RacedError
from caisson_scheduler.db.idempotency import IdempotencyKey
from caisson_scheduler.db.timers import parse_timers
from caisson_scheduler.db.workers import LOST
from caisson_scheduler.model.checkpoints import Checkpoint
from caisson_scheduler.model.drift import VmRecord
from caisson_scheduler.model.ingress import Ingress
from caisson_scheduler.model.mounts import Mount
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.preemption import Preempted
from caisson_scheduler.model.records import Sandbox, StoredOperation
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.states import State, Verb
from caisson_scheduler.model.timestamps import EPOCH
from caisson_scheduler.model.worker import RESPONSIVE_SECONDS

MOUNTS = TypeAdapter(tuple[Mount, ...])
_CHECKPOINT = TypeAdapter(Checkpoint)
# Those that a column of the same name holds as they are.
_PLAIN_FIELDS = (
    *("id", "scope", "template", "in_vault", "parent_id", "from_pool", "state_reason", "worker_id"),
    *("last_worker_id", "driver", "emulated", "epoch", "wake_after_start", "deadline", "position"),
    *("lifetime_start", "lease_seconds", "checkpoint_seconds", "create_time", "update_time"),
    "reserve_memory",
)

_COLUMNS = f"""s.*,
    (SELECT address FROM workers w WHERE id = s.worker_id AND NOT {LOST}) AS address,
    (SELECT id FROM snapshots WHERE sandbox_id = s.id AND NOT salvaged
        ORDER BY position DESC LIMIT 1) AS last_snapshot_id,
    -- A statement does not see what its own `forget_checkpoint` deletes.
    (SELECT to_jsonb(c) || jsonb_build_object('object_id', c.image_id) FROM checkpoints c
        WHERE sandbox_id = s.id AND c.image_id IS NOT NULL AND s.checkpoint_seconds > 0
            AND s.worker_id IS NOT NULL AND (c.epoch = s.epoch OR s.state = 'lost')) AS checkpoint,
    coalesce(
        (SELECT name || substr(s.template, length(id) + 1) FROM templates
            WHERE id = split_part(s.template, ':', 1)
                AND (in_scope(scope, s.scope) OR in_scope(s.scope, scope))),
        (SELECT name FROM snapshots WHERE id = s.template
            AND (in_scope(scope, s.scope) OR in_scope(s.scope, scope)))) AS template_name"""

# Both take `_new_values`, and a relation `spot` with the sandbox's id and its worker.
_INSERT = """
    INSERT INTO sandboxes (
        id, worker_id, last_worker_id, driver, emulated, from_pool, state,
        template, cpus, memory_mib, disk_mib, scope, labels, env, secrets, parent_id, policy,
        rights, in_vault, timers, mounts, operation, owner, ingress, lease_seconds, lease_end,
        checkpoint_seconds, reserve_memory)
    SELECT spot.id, w.id, w.id, w.driver, w.emulated, spot.from_pool, 'starting',
        $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17,
        $18, lease_now() + nullif($18::bigint, 0), $19, $20
    FROM spot JOIN workers w ON w.id = spot.worker_id
    RETURNING *"""


class SandboxFilter(NamedTuple):
    states: Sequence[State]
    # Each is `key=value`.
    labels: Sequence[str] = ()
    template: str = ""
    created_since: datetime = EPOCH
    preempted_as_running: bool = False


def _parse_operation(stored: str) -> StoredOperation:
    fields = json.loads(stored)
    fields["object_id"] = fields.pop("image_id", "")
    return StoredOperation(fields["id"], Verb(fields.pop("action")), fields)


def _dump_operation(operation: StoredOperation) -> str:
    """SQL reads some keys too: `id`, `previous_worker_id`, and whether there is an `epoch`."""
    fields = {"image_id" if key == "object_id" else key: v for key, v in operation.fields.items()}
    return json.dumps({**fields, "action": operation.verb})


def _parse(row: asyncpg.Record) -> Sandbox:
    return Sandbox(
        **{name: row[name] for name in _PLAIN_FIELDS},
        shape=Shape(row["cpus"], row["memory_mib"], row["disk_mib"]),
        labels=json.loads(row["labels"]),
        env=json.loads(row["env"]),
        policy=Policy.FromString(row["policy"]),
        secrets=tuple(row["secrets"]),
        grant=Grant.FromString(row["rights"]),
        timers=parse_timers(row["timers"]),
        ingress=Ingress(**json.loads(row["ingress"])),
        mounts=MOUNTS.validate_json(row["mounts"]),
        state=State(row["state"]),
        object_id=row["image_id"],
        preempted=Preempted(why) if (why := row["wake_after_start"] and row["preempted"]) else None,
        operation=_parse_operation(row["operation"]) if row["operation"] else None,
        version=row["turn"],
        address=row["address"] or "",
        last_snapshot_id=row["last_snapshot_id"] or "",
        template_name=row["template_name"] or "",
        checkpoint=_CHECKPOINT.validate_json(row["checkpoint"]) if row["checkpoint"] else None,
    )


def _written(row: asyncpg.Record | None) -> Sandbox:
    if row is None:
        raise RacedError
    return _parse(row)


def _changing_values(sandbox: Sandbox) -> tuple[Any, ...]:
    return (
        sandbox.policy.SerializeToString(),
        sandbox.grant.SerializeToString(),
        sandbox.in_vault,
        json.dumps(sandbox.timers._asdict()),
        MOUNTS.dump_json(sandbox.mounts).decode(),
        _dump_operation(sandbox.operation) if sandbox.operation else None,
    )


def _new_values(draft: Sandbox, owner: int) -> tuple[Any, ...]:
    return (
        draft.template,
        *draft.shape,
        draft.scope,
        json.dumps(dict(draft.labels)),
        json.dumps(draft.env),
        list(draft.secrets),
        draft.parent_id,
        *_changing_values(draft),
        owner,
        json.dumps(draft.ingress._asdict()),
        draft.lease_seconds,
        draft.checkpoint_seconds,
        draft.reserve_memory,
    )


async def insert(connection: Connection, draft: Sandbox, worker_id: str, owner: int) -> Sandbox:
    row = await connection.fetchrow(
        f"""WITH spot AS (SELECT $21::text AS id, $22::text AS worker_id, false AS from_pool),
            s AS ({_INSERT})
        SELECT {_COLUMNS} FROM s""",
        *_new_values(draft, owner),
        draft.id,
        worker_id,
    )
    return _written(row)


async def claim_warm(
    connection: Connection, draft: Sandbox, template: str, owner: int, key: IdempotencyKey | None
) -> Sandbox | None:
    """Turns a warm VM into a sandbox, and notes its key, in one statement."""
    try:
        row = await connection.fetchrow(
            f"""WITH spot AS (
                    DELETE FROM warm_machines WHERE id = (
                        SELECT m.id FROM warm_machines m JOIN workers w ON w.id = m.worker_id
                        WHERE (template, cpus, memory_mib, disk_mib) = ($23, $2, $3, $4)
                            AND filler IS NULL AND healthy AND NOT unreachable
                            AND (encrypts OR NOT $24)
                            AND online_until > now() AND (life = 0
                                OR heartbeat_time > now() - interval '{RESPONSIVE_SECONDS} s')
                        ORDER BY m.create_time LIMIT 1 FOR UPDATE OF m SKIP LOCKED)
                    RETURNING id, worker_id, true AS from_pool),
                s AS ({_INSERT}),
                noted AS (
                    INSERT INTO requests (key, fingerprint, operation_id, sandbox_id, result_ids)
                    SELECT $21, $22, operation ->> 'id', id, ARRAY[id] FROM s
                    WHERE $21::bytea IS NOT NULL)
            SELECT {_COLUMNS} FROM s""",
            *_new_values(draft, owner),
            *(key or (None, None)),
            template,
            draft.uses_recordings,
        )
    except asyncpg.UniqueViolationError:
        return None  # The request is a repeat.
    return _parse(row) if row else None


_SAVE = """
    UPDATE sandboxes SET
        policy = $3, rights = $4, in_vault = $5, timers = $6, mounts = $7, operation = $8,
        state = $9, state_reason = $10, worker_id = $11,
        last_worker_id = coalesce($11, last_worker_id), driver = $12, emulated = $13, epoch = $14,
        image_id = $15, wake_after_start = $16, expire_time = $17, ingress = $18,
        deadline = $19, lifetime_start = $20, checkpoint_seconds = $21, preempted = $22,
        cpus = $23, memory_mib = $24, disk_mib = $25, {also}
    WHERE id = $1 AND turn = $2 AND owner IS {owner} RETURNING *"""


def _saved_values(sandbox: Sandbox) -> tuple[Any, ...]:
    lifetime_start = sandbox.lifetime_start or sandbox.create_time
    return (
        sandbox.id,
        sandbox.version,
        *_changing_values(sandbox),
        sandbox.state,
        storable(sandbox.state_reason),
        sandbox.worker_id,
        sandbox.driver,
        sandbox.emulated,
        sandbox.epoch,
        sandbox.object_id,
        sandbox.wake_after_start,
        sandbox.timers.expiry(
            sandbox.state, lifetime_start, sandbox.deadline, bool(sandbox.preempted)
        ),
        json.dumps(sandbox.ingress._asdict()),
        sandbox.deadline,
        sandbox.lifetime_start,
        sandbox.checkpoint_seconds,
        sandbox.preempted or "",
        *sandbox.shape,
    )


def storable(text: str) -> str:
    return text.replace("\0", "")


async def begin(connection: Connection, sandbox: Sandbox, owner: int) -> Sandbox:
    """Records `sandbox.operation`, if nothing has happened since the sandbox was read."""
    update = _SAVE.format(also="owner = $26, turn = turn + 1", owner="NULL")
    query = f"WITH s AS ({update}) SELECT {_COLUMNS} FROM s"
    return _written(await connection.fetchrow(query, *_saved_values(sandbox), owner))


async def advance(connection: Connection, sandbox: Sandbox) -> Sandbox:
    """Records how far the operation has come."""
    update = _SAVE.format(also="owner = owner", owner="NOT NULL")
    query = f"WITH s AS ({update}) SELECT {_COLUMNS} FROM s"
    return _written(await connection.fetchrow(query, *_saved_values(sandbox)))


async def end(connection: Connection, sandbox: Sandbox, event: str, detail: str) -> Sandbox:
    """Records the outcome, lets go of the operation's objects and announces it."""
    # Idle time counts from `wake_time` at the earliest, and so from a change of its timers.
    # A busy sandbox that was preempted takes its turn by `update_time`, so nothing may move that.
    update = _SAVE.format(
        also="""owner = NULL,
            update_time = CASE WHEN state = 'suspended' AND $22 = 'busy'
                THEN update_time ELSE now() END,
            env = CASE WHEN $9 = 'deleted' THEN '{}' ELSE env END,
            wake_time = CASE WHEN $9 = 'running' AND (state <> 'running' OR epoch <> $14)
                    OR timers -> 'idle_pause_seconds' <> $6::jsonb -> 'idle_pause_seconds'
                    OR timers -> 'idle_suspend_seconds' <> $6::jsonb -> 'idle_suspend_seconds'
                THEN now() ELSE wake_time END""",
        owner="NOT NULL",
    )
    row = await connection.fetchrow(
        f"""WITH s AS ({update}),
            released AS (DELETE FROM holds WHERE sandbox_id = (SELECT id FROM s))
        SELECT {_COLUMNS}, record_event(s.id, s.scope, $26, s.state, $27) FROM s""",
        *_saved_values(sandbox),
        event,
        storable(detail),
    )
    return _written(row)


async def lock(connection: Connection, sandboxes: Sequence[Sandbox]) -> None:
    """Makes sure, until the transaction ends, that these operations are still the caller's."""
    rows = await connection.fetch(
        """SELECT id, turn FROM sandboxes WHERE id = ANY($1) AND owner IS NOT NULL
        ORDER BY id FOR NO KEY UPDATE""",
        [sandbox.id for sandbox in sandboxes],
    )
    if {tuple(row) for row in rows} != {(sandbox.id, sandbox.version) for sandbox in sandboxes}:
        raise RacedError


async def lock_unchanged(connection: Connection, sandbox: Sandbox) -> None:
    """Makes sure, until the transaction ends, that no operation has begun since it was read."""
    query = "SELECT true FROM sandboxes WHERE id = $1 AND turn = $2 FOR NO KEY UPDATE"
    if not await connection.fetchval(query, sandbox.id, sandbox.version):
        raise RacedError


async def adopt(connection: Connection, sandbox: Sandbox, owner: int) -> Sandbox | None:
    """Takes over an operation of a dead scheduler's, or one that `owner` has stopped driving."""
    row = await connection.fetchrow(
        f"""WITH s AS (
            UPDATE sandboxes SET owner = $3, turn = turn + 1
            WHERE id = $1 AND turn = $2 AND (owner = $3 OR has_died(owner)) RETURNING *)
        SELECT {_COLUMNS} FROM s""",
        sandbox.id,
        sandbox.version,
        owner,
    )
    return _parse(row) if row else None


async def discard(connection: Connection, sandbox_id: str) -> None:
    """Removes a sandbox that never started."""
    await connection.execute(
        """WITH s AS (DELETE FROM sandboxes WHERE id = $1 AND state = 'starting' RETURNING id)
        SELECT record_event(id, '', '', '', '') FROM s""",
        sandbox_id,
    )


async def get(connection: Connection, sandbox_id: str) -> Sandbox | None:
    row = await connection.fetchrow(f"SELECT {_COLUMNS} FROM sandboxes s WHERE id = $1", sandbox_id)
    return _parse(row) if row else None


async def get_many(connection: Connection, ids: Sequence[str]) -> list[Sandbox]:
    query = f"SELECT {_COLUMNS} FROM sandboxes s WHERE id = ANY($1) ORDER BY position"
    return [_parse(row) for row in await connection.fetch(query, ids)]


async def page(
    connection: Connection, scope: str, only: SandboxFilter, wanted: Page
) -> list[Sandbox]:
    # Spelled out, since the planner cannot match a parameter to a partial index.
    live = "" if State.DELETED in only.states else "AND state <> 'deleted'"
    beyond, order = (">", "ASC") if wanted.oldest_first else ("<", "DESC")
    rows = await connection.fetch(
        f"""SELECT {_COLUMNS} FROM sandboxes s
        WHERE position {beyond} $1 AND in_scope(scope, $2) {live}
            AND CASE WHEN $8 AND wake_after_start AND preempted IN ('busy', 'idle')
                THEN 'running' ELSE state END = ANY($4)
            AND $5::text[] <@ ARRAY(SELECT key || '=' || value FROM jsonb_each_text(labels))
            AND $6 IN ('', template) AND create_time >= $7
        ORDER BY position {order} LIMIT $3""",
        wanted.before,
        scope,
        wanted.limit,
        *only,
    )
    return [_parse(row) for row in rows]


async def vm_records(connection: Connection, worker_id: str) -> list[VmRecord]:
    rows = await connection.fetch(
        """SELECT id, epoch, turn, state, owner IS NOT NULL, timers,
            extract(epoch FROM now() - wake_time)::float8, state_reason, reserve_memory
        FROM sandboxes
        WHERE worker_id = $1 OR (owner IS NOT NULL AND operation ->> 'previous_worker_id' = $1)""",
        worker_id,
    )
    return [
        VmRecord(sandbox_id, epoch, version, State(state), busy, parse_timers(timers), *rest)
        for sandbox_id, epoch, version, state, busy, timers, *rest in rows
    ]


async def busy(connection: Connection, owner: int) -> dict[str, str]:
    """The ids of the operations that are `owner`'s or a dead scheduler's, by their sandboxes'."""
    rows = await connection.fetch(
        """SELECT id, operation ->> 'id' FROM sandboxes
        WHERE owner IS NOT NULL AND (owner = $1 OR has_died(owner)) ORDER BY position""",
        owner,
    )
    return {row[0]: row[1] for row in rows}


async def restart_idle_time(connection: Connection, sandbox_id: str) -> None:
    await connection.execute("UPDATE sandboxes SET wake_time = now() WHERE id = $1", sandbox_id)


async def explain(connection: Connection, sandbox: Sandbox | VmRecord, reason: str) -> None:
    """Replaces its `state_reason`, if nothing has happened since it was read."""
    changed = await connection.fetchval(
        """UPDATE sandboxes SET state_reason = $3, turn = turn + 1
        WHERE id = $1 AND turn = $2 AND owner IS NULL RETURNING true""",
        sandbox.id,
        sandbox.version,
        storable(reason),
    )
    if not changed:
        raise RacedError


async def with_vms(connection: Connection) -> list[str]:
    """Sandboxes that have a VM, or are getting one."""
    rows = await connection.fetch(
        """SELECT id FROM sandboxes
        WHERE worker_id IS NOT NULL AND (state <> 'lost' OR owner IS NOT NULL)"""
    )
    return [row["id"] for row in rows]


async def on_lost_workers(connection: Connection) -> list[tuple[str, int, str]]:
    """The id, version and worker of each sandbox whose VM went with a lost worker."""
    rows = await connection.fetch(
        f"""SELECT s.id, turn, w.id FROM workers w JOIN sandboxes s ON s.worker_id = w.id
        WHERE w.condemned AND {LOST} AND state IN ('running', 'paused') AND owner IS NULL"""
    )
    return [(sandbox_id, version, worker_id) for sandbox_id, version, worker_id in rows]


async def on_worker(connection: Connection, worker_id: str) -> list[Sandbox]:
    query = f"SELECT {_COLUMNS} FROM sandboxes s WHERE worker_id = $1 ORDER BY position"
    return [_parse(row) for row in await connection.fetch(query, worker_id)]


async def prune(connection: Connection, seconds: float, limit: int) -> int:
    rows = await connection.fetch(
        """DELETE FROM sandboxes WHERE id IN (
            SELECT id FROM sandboxes
            WHERE state = 'deleted' AND update_time < now() - make_interval(secs => $1)
            ORDER BY update_time LIMIT $2 FOR UPDATE SKIP LOCKED)
        RETURNING id""",
        seconds,
        limit,
    )
    return len(rows)


async def count_by_state(connection: Connection) -> dict[str, int]:
    query = "SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY state"
    return {row["state"]: row["count"] for row in await connection.fetch(query)}


async def operation_ids(connection: Connection) -> list[str]:
    query = "SELECT operation ->> 'id' FROM sandboxes WHERE owner IS NOT NULL"
    return [row[0] for row in await connection.fetch(query)]
