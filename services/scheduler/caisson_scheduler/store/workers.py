"""Workers with their load, and the switch that stops new work."""

import json

from caisson_lib.database import Connection
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.placement import Warm, Worker
from caisson_scheduler.shapes import Size


async def heartbeat(connection: Connection, report: HeartbeatRequest, timeout: float) -> None:
    await connection.execute(
        """INSERT INTO workers VALUES ($1, $2, $3, $4, $5, now(), now() + make_interval(secs => $6))
        ON CONFLICT (id) DO UPDATE SET
            address = $2, driver = $3, emulated = $4, report = $5,
            heartbeat_time = now(), online_until = excluded.online_until""",
        report.worker_id,
        report.address,
        report.driver,
        report.emulated,
        report.SerializeToString(),
        timeout,
    )


async def load(connection: Connection) -> list[Worker]:
    """One statement, so that a VM which is being claimed counts once: as warm or as a sandbox."""
    rows = await connection.fetch(
        """SELECT w.report, w.online_until > now(), w.heartbeat_time, used.*, (
            SELECT coalesce(json_agg(json_build_array(
                id, template, filler IS NULL, cpus, memory_mib, disk_mib
            ) ORDER BY create_time), '[]') FROM warm_machines WHERE worker_id = w.id)
        FROM workers w, LATERAL (
            SELECT coalesce(sum(memory_mib), 0)::bigint, count(*) FROM sandboxes
            WHERE worker_id = w.id AND (state <> 'lost' OR operation ? 'epoch')) used
        ORDER BY w.id"""
    )
    return [
        Worker(
            HeartbeatRequest.FromString(report),
            online,
            heartbeat_time,
            memory_mib,
            sandboxes,
            tuple(
                Warm(machine_id, template, Size(*size), ready)
                for machine_id, template, ready, *size in json.loads(warm)
            ),
        )
        for report, online, heartbeat_time, memory_mib, sandboxes, warm in rows
    ]


async def lock_placement(connection: Connection) -> bool:
    """Keeps others from placing until the transaction ends. False if new work is refused."""
    return not await connection.fetchval("SELECT quiesced FROM fleet FOR UPDATE")


async def set_quiesced(connection: Connection, quiesced: bool) -> None:
    await connection.execute("UPDATE fleet SET quiesced = $1", quiesced)
