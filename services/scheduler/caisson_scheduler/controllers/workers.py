"""Which workers are in the fleet: their heartbeats, expired leases, draining and removal."""

import logging
import random
from dataclasses import dataclass

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.identity import NAME
from caisson_lib.database import Database
from caisson_lib.rpc.mtls_server import PEER
from caisson_lib.rpc.transport import worker_address
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest, HeartbeatResponse
from caisson_scheduler.clients.vault import VaultClient
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import events, pools, sandboxes, workers
from caisson_scheduler.model import worker_lease
from caisson_scheduler.model.worker import Worker
from caisson_scheduler.placement.worker_cache import WorkerCache

log = logging.getLogger(__name__)

_MAX_REPORT_BYTES = 1 << 20


def _no_such_worker(name: str) -> CaissonError:
    return CaissonError(
        Reason.NOT_FOUND, f"There is no worker {name}. `caisson worker ls` shows those that exist."
    )


def _set_remote_address(report: HeartbeatRequest, host: str) -> None:
    """A worker names no socket and no other worker, whatever address it gives."""
    try:
        if not 0 < report.incarnation < 2**63 - 1 or report.ByteSize() > _MAX_REPORT_BYTES:
            raise ValueError("its incarnation or its size is out of range")
        report.address = worker_address(report.worker_id, report.address or host, report.port)
    except ValueError as error:
        raise CaissonError(Reason.INVALID_ARGUMENT, f"Bad heartbeat: {error}.") from None


@dataclass
class WorkerRegistry:
    settings: SchedulerSettings
    cluster: ClusterSettings
    database: Database
    vmm: VmmClient
    vault: VaultClient
    worker_cache: WorkerCache

    async def heartbeat(self, report: HeartbeatRequest) -> HeartbeatResponse:
        kills = list(report.memory_kills)
        report.ClearField("memory_kills")
        answer = await self._renew(report)
        for kill in () if answer.next_incarnation else kills:
            await self.database.query(events.note_memory_kills, report.worker_id, kill)
        return answer

    async def _renew(self, report: HeartbeatRequest) -> HeartbeatResponse:
        lease, generation = self.settings.worker_timeout_seconds, 0
        if peer := PEER.get():
            generation = peer.identity.generation
            _set_remote_address(report, peer.host)
        if await self.database.query(workers.renew_lease, report, generation, lease):
            return HeartbeatResponse(lease_seconds=lease)
        async with self.database.transaction() as connection:
            held = await workers.lock_lease(connection, report.worker_id)
            if incarnation := worker_lease.check_heartbeat(
                held, report.worker_id, generation, report.incarnation
            ):
                return HeartbeatResponse(next_incarnation=incarnation)
            await workers.grant_lease(connection, report, generation, lease)
        log.info("a worker has registered", extra={"worker": report.worker_id})
        return HeartbeatResponse(lease_seconds=lease)

    async def check_certificate(self, name: str) -> None:
        """A host that was removed must not act for the one that has taken its name."""
        if peer := PEER.get():
            held = await self.database.query(workers.lock_lease, name)
            if held and peer.identity.generation < held.generation:
                raise worker_lease.was_removed(name)

    async def expire_workers(self) -> None:
        async with self.database.connection() as connection:
            known = await self.worker_cache.recent(connection)
            for worker in worker_lease.overdue(known, self.settings):
                if await workers.revoke_lease(connection, worker):
                    log.warning("revoking a silent worker's lease", extra={"worker": worker.id})
                    await pools.remove_on(connection, worker.id)
        for worker in known:
            if worker.lease_revoked and not worker.fenced:
                await self._fence(worker, known)

    async def _fence(self, worker: Worker, known: list[Worker]) -> None:
        if writers := [each for each in known if each.responsive]:
            address = random.choice(writers).report.address
            await self.vmm.fence(address, worker.id, worker.report.incarnation)
        elif not worker_lease.may_go_unfenced(worker, known, self.settings):
            return
        seconds = worker_lease.seconds_to_lapse(self.settings)
        await self.database.query(workers.set_fenced, worker, seconds)

    async def set_draining(self, name: str, draining: str) -> Worker:
        """The reconciler then suspends each of its sandboxes, and resumes it elsewhere."""
        async with self.database.transaction() as connection:
            await workers.lock_placement(connection, [name])
            if not await workers.set_draining(connection, name, draining):
                raise _no_such_worker(name)
            if draining:
                await pools.remove_on(connection, name)
            (worker,) = await workers.load(connection, [name])
        return worker

    async def remove(self, name: str, force: bool) -> None:
        """Can be repeated, and must be if it fails."""
        if not self.cluster.enabled:
            raise CaissonError(
                Reason.WRONG_STATE, "This installation is one host. Use `caisson down`."
            )
        async with self.database.transaction() as connection:
            await workers.lock_placement(connection, [name])
            await pools.remove_on(connection, name)
            held = await workers.lock_lease(connection, name)
            count = len(await sandboxes.on_worker(connection, name))
            if held and count and not (force or held.lost or held.removed):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Worker {name} has {count} sandboxes. Move them with `caisson worker drain "
                    f"{name}`, or give them up with --force.",
                )
            await workers.mark_removed(connection, name, empty=not count)
        generation = await self._revoke_certificate(name)
        if not (held or generation):
            raise _no_such_worker(name)
        await self.database.query(workers.refuse_up_to, name, generation)

    async def prune_lost(self) -> None:
        """Its certificate has expired, so it loses nothing but a name that another may need."""
        async with self.database.connection() as connection:
            departed = [
                worker.id
                for worker in await self.worker_cache.exact(connection)
                if worker.lost
                and worker.silent_seconds > self.cluster.certificate_seconds
                and not await sandboxes.on_worker(connection, worker.id)
            ]
        for name in departed:
            # First, since a worker that is removed here is never looked at again.
            await self._revoke_certificate(name)
            await self.remove(name, force=False)

    async def _revoke_certificate(self, name: str) -> int:
        return await self.vault.revoke_certificate(name) if NAME.fullmatch(name) else 0
