"""Workers with their load, and the switch that stops new work.

The column `life` is a worker's incarnation, `generation` is its certificate's, and `condemned` says
that its lease is revoked.
"""

import json
from collections.abc import Sequence

from caisson_lib.database import Connection
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.worker import RESPONSIVE_SECONDS, WarmVm, Worker
from caisson_scheduler.model.worker_lease import LeaseState

LOST = "coalesce(w.lost_time <= now(), false)"

_HEARTBEAT = f"""
    address = $2, driver = $3, emulated = $4, report = $5, start_id = $9, healthy = $11,
    encrypts = $12,
    platform = coalesce(nullif($10, ''), w.platform),
    heartbeat_time = now(), online_until = now() + make_interval(secs => $6),
    online_since = CASE WHEN w.heartbeat_time < now() - interval '{RESPONSIVE_SECONDS} s'
        THEN now() ELSE w.online_since END,
    draining = CASE WHEN (w.draining = 'leave' AND w.start_id <> $9) OR w.removed
        THEN '' ELSE w.draining END"""


def _values(report: HeartbeatRequest, generation: int, timeout: float) -> tuple[object, ...]:
    return (
        *(report.worker_id, report.address, report.driver, report.emulated),
        *(report.SerializeToString(), timeout, generation, report.incarnation),
        *(report.start_id, report.platform, not report.problem, report.encrypts),
    )


async def renew_lease(
    connection: Connection, report: HeartbeatRequest, generation: int, timeout: float
) -> bool:
    """The usual heartbeat, in one statement. False if it needs `check_heartbeat`."""
    query = f"""UPDATE workers w SET {_HEARTBEAT}
        WHERE id = $1 AND generation = $7 AND life = $8 AND NOT condemned RETURNING true"""
    return bool(await connection.fetchval(query, *_values(report, generation, timeout)))


async def lock_lease(connection: Connection, worker_id: str) -> LeaseState | None:
    row = await connection.fetchrow(
        f"""SELECT generation, life, condemned, {LOST}, removed FROM workers w
        WHERE id = $1 FOR NO KEY UPDATE""",
        worker_id,
    )
    return LeaseState(*row) if row else None


async def grant_lease(
    connection: Connection, report: HeartbeatRequest, generation: int, timeout: float
) -> None:
    await connection.execute(
        f"""INSERT INTO workers AS w (id, address, driver, emulated, report, heartbeat_time,
            online_until, generation, life, start_id, platform, healthy, encrypts)
        VALUES ($1, $2, $3, $4, $5, now(), now() + make_interval(secs => $6), $7, $8, $9, $10, $11,
            $12)
        ON CONFLICT (id) DO UPDATE SET {_HEARTBEAT},
            generation = $7, life = $8, condemned = false, lost_time = NULL, removed = false""",
        *_values(report, generation, timeout),
    )


async def load(connection: Connection, only: Sequence[str] | None = None) -> list[Worker]:
    """One statement, so that a VM which is being claimed counts once: as warm or as a sandbox."""
    rows = await connection.fetch(
        f"""SELECT w.report, w.online_until > now(), w.heartbeat_time, memory_mib, sandboxes, (
                SELECT coalesce(json_agg(json_build_array(
                    id, template, filler IS NULL, cpus, memory_mib, disk_mib
                ) ORDER BY create_time), '[]') FROM warm_machines WHERE worker_id = w.id),
            cpus, extract(epoch FROM now() - heartbeat_time)::float8,
            extract(epoch FROM now() - online_since)::float8,
            draining, condemned, lost_time IS NOT NULL, {LOST}, removed, unreachable, reserved_mib
        FROM workers w, LATERAL (
            SELECT coalesce(sum(memory_mib), 0)::bigint AS memory_mib, count(*) AS sandboxes,
                coalesce(sum(cpus), 0)::bigint AS cpus,
                coalesce(sum(memory_mib) FILTER (WHERE reserve_memory), 0)::bigint AS reserved_mib
            FROM sandboxes
            WHERE worker_id = w.id AND (state <> 'lost' OR operation ? 'epoch')) used
        WHERE NOT (removed AND {LOST}) {"" if only is None else "AND w.id = ANY($1)"}
        ORDER BY w.id""",
        *(() if only is None else (only,)),
    )
    return [
        Worker(
            HeartbeatRequest.FromString(report),
            online,
            heartbeat_time,
            memory_mib,
            sandboxes,
            tuple(
                WarmVm(vm_id, template, Shape(*shape), ready)
                for vm_id, template, ready, *shape in json.loads(warm)
            ),
            *rest,
        )
        for report, online, heartbeat_time, memory_mib, sandboxes, warm, *rest in rows
    ]


async def set_draining(connection: Connection, worker_id: str, draining: str) -> bool:
    """A worker that leaves while it is drained is still drained when it comes back."""
    found = await connection.fetchval(
        """UPDATE workers SET draining = CASE WHEN (draining, $2) = ('drain', 'leave')
            THEN draining ELSE $2 END
        WHERE id = $1 AND NOT removed RETURNING true""",
        worker_id,
        draining,
    )
    return bool(found)


async def set_unreachable(connection: Connection, worker_id: str, unreachable: bool) -> None:
    """One that is silent too is only away."""
    await connection.execute(
        f"""UPDATE workers SET unreachable = $2 WHERE id = $1
            AND (NOT $2 OR heartbeat_time > now() - interval '{RESPONSIVE_SECONDS} s')""",
        worker_id,
        unreachable,
    )


async def revoke_lease(connection: Connection, worker: Worker) -> bool:
    """Unless it has sent a heartbeat since it was read."""
    found = await connection.fetchval(
        """UPDATE workers SET condemned = true
        WHERE id = $1 AND heartbeat_time = $2 AND NOT condemned RETURNING true""",
        worker.id,
        worker.heartbeat_time,
    )
    return bool(found)


async def set_fenced(connection: Connection, worker: Worker, seconds_to_lapse: float) -> None:
    await connection.execute(
        """UPDATE workers SET lost_time = now() + make_interval(secs => $3)
        WHERE id = $1 AND life = $2 AND condemned AND lost_time IS NULL""",
        worker.id,
        worker.report.incarnation,
        seconds_to_lapse,
    )


async def mark_removed(connection: Connection, worker_id: str, empty: bool) -> None:
    """One with no sandbox has no lease worth waiting for."""
    await connection.execute(
        """UPDATE workers SET removed = true, condemned = true, online_until = now(),
            lost_time = CASE WHEN $2 THEN now() ELSE lost_time END
        WHERE id = $1""",
        worker_id,
        empty,
    )


async def refuse_up_to(connection: Connection, worker_id: str, generation: int) -> None:
    """For a worker that joined, and was removed before its first heartbeat."""
    await connection.execute(
        """INSERT INTO workers AS w (id, address, driver, emulated, report, heartbeat_time,
            online_until, generation, condemned, lost_time, removed)
        VALUES ($1, '', '', false, '', now(), now(), $2, true, now(), true)
        ON CONFLICT (id) DO UPDATE SET generation = $2 WHERE w.removed AND w.generation < $2""",
        worker_id,
        generation,
    )


async def lock_placement(connection: Connection, ids: Sequence[str]) -> bool:
    """Keeps others from placing on these workers until the transaction ends.

    False if new work is refused. To wait for more workers after these could deadlock.
    """
    return await lock_some(connection, ids) is not None


async def lock_some(
    connection: Connection, ids: Sequence[str] | None, likely: Sequence[str] = (), most: int = 0
) -> list[str] | None:
    """Waits for `ids`, or for all workers, and then takes the first of `likely` that no one has.

    Returns those that it has locked, or None if new work is refused.
    """
    query = "SELECT quiesced, held FROM lock_workers($1, $2, $3)"
    ((quiesced, held),) = await connection.fetch(query, ids, likely, most)
    return None if quiesced else list(held)


async def begin_locking(connection: Connection) -> None:
    await connection.execute("SAVEPOINT placement")


async def unlock(connection: Connection) -> None:
    """Lets go of the workers that were locked since `begin_locking`."""
    await connection.execute("ROLLBACK TO placement")


async def set_quiesced(connection: Connection, quiesced: bool) -> None:
    """Needs a transaction. It waits for the placements that are under way."""
    if quiesced:
        # Those who share a row's lock pass one who waits for it. With a table's they queue.
        await connection.execute("LOCK fleet IN EXCLUSIVE MODE")
    await connection.execute("UPDATE fleet SET quiesced = $1 WHERE quiesced <> $1", quiesced)
