"""Which workers are in the fleet: hears them, gives up the silent, and removes them."""

import logging
import random

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.identity import NAME
from caisson_lib.rpc.mtls_server import PEER
from caisson_lib.rpc.transport import worker_address
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest, HeartbeatResponse
from caisson_scheduler.db import events, pools, sandboxes, workers
from caisson_scheduler.model import worker_lease
from caisson_scheduler.model.placement import Worker
from caisson_scheduler.operations.deps import Backends

log = logging.getLogger(__name__)

_MAX_REPORT_BYTES = 1 << 20


def no_such_worker(name: str) -> CaissonError:
    return CaissonError(
        Reason.NOT_FOUND, f"There is no worker {name}. `caisson worker ls` shows those that exist."
    )


def _place_remote(report: HeartbeatRequest, host: str) -> None:
    """A worker names no socket and no other worker, whatever address it gives."""
    try:
        if not 0 < report.life < 2**63 - 1 or report.ByteSize() > _MAX_REPORT_BYTES:
            raise ValueError("its life or its size is out of range")
        report.address = worker_address(report.worker_id, report.address or host, report.port)
    except ValueError as error:
        raise CaissonError(Reason.INVALID_ARGUMENT, f"Bad heartbeat: {error}.") from None


class Roster:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._database = backends.database

    async def hear(self, report: HeartbeatRequest) -> HeartbeatResponse:
        kills = list(report.memory_kills)
        report.ClearField("memory_kills")
        answer = await self._renew(report)
        for kill in () if answer.next_life else kills:
            async with self._database.connection() as connection:
                await events.note_memory_kills(connection, report.worker_id, kill)
        return answer

    async def _renew(self, report: HeartbeatRequest) -> HeartbeatResponse:
        lease, generation = self._backends.settings.worker_timeout_seconds, 0
        if peer := PEER.get():
            generation = peer.identity.generation
            _place_remote(report, peer.host)
        async with self._database.connection() as connection:
            if await workers.beat_again(connection, report, generation, lease):
                return HeartbeatResponse(lease_seconds=lease)
        async with self._database.transaction() as connection:
            held = await workers.lock_standing(connection, report.worker_id)
            if next_life := worker_lease.judge(held, report.worker_id, generation, report.life):
                return HeartbeatResponse(next_life=next_life)
            await workers.admit(connection, report, generation, lease)
        log.info("a worker has come", extra={"worker": report.worker_id})
        return HeartbeatResponse(lease_seconds=lease)

    async def check_holder(self, name: str) -> None:
        """A machine that was removed must not act for the one that has taken its name."""
        if peer := PEER.get():
            async with self._database.connection() as connection:
                held = await workers.lock_standing(connection, name)
            if held and peer.identity.generation < held.generation:
                raise worker_lease.was_removed(name)

    async def give_up_silent(self) -> None:
        settings = self._backends.settings
        async with self._database.connection() as connection:
            known = await self._backends.fleet.recent(connection)
            for worker in worker_lease.overdue(known, settings):
                if await workers.condemn(connection, worker):
                    log.warning("giving up a worker", extra={"worker": worker.id})
                    await pools.remove_on(connection, worker.id)
        for worker in known:
            if worker.condemned and not worker.fenced:
                await self._fence(worker, known)

    async def _fence(self, worker: Worker, known: list[Worker]) -> None:
        if writers := [each for each in known if each.responsive]:
            address = random.choice(writers).report.address
            await self._backends.machines.fence(address, worker.id, worker.report.life)
        elif not worker_lease.may_go_unfenced(worker, known, self._backends.settings):
            return
        async with self._database.connection() as connection:
            seconds = worker_lease.seconds_to_lapse(self._backends.settings)
            await workers.set_fenced(connection, worker, seconds)

    async def remove(self, name: str, force: bool) -> None:
        """Can be repeated, and must be if it fails."""
        if not self._backends.cluster.enabled:
            raise CaissonError(
                Reason.WRONG_STATE, "This installation is one machine. Use `caisson down`."
            )
        async with self._database.transaction() as connection:
            await workers.lock_placement(connection)
            await pools.remove_on(connection, name)
            held = await workers.lock_standing(connection, name)
            count = len(await sandboxes.on_worker(connection, name))
            if held and count and not (force or held.lost or held.removed):
                raise CaissonError(
                    Reason.WRONG_STATE,
                    f"Worker {name} has {count} sandboxes. Move them with `caisson worker drain "
                    f"{name}`, or give them up with --force.",
                )
            await workers.retire(connection, name, empty=not count)
        generation = await self._dismiss(name)
        if not (held or generation):
            raise no_such_worker(name)
        async with self._database.connection() as connection:
            await workers.refuse_up_to(connection, name, generation)

    async def forget_departed(self) -> None:
        """Its certificate has expired, so it loses nothing but a name that another may need."""
        async with self._database.connection() as connection:
            departed = [
                worker.id
                for worker in await self._backends.fleet.exact(connection)
                if worker.lost
                and worker.silent_seconds > self._backends.cluster.certificate_seconds
                and not await sandboxes.on_worker(connection, worker.id)
            ]
        for name in departed:
            # First, since a worker that is removed here is never looked at again.
            await self._dismiss(name)
            await self.remove(name, force=False)

    async def _dismiss(self, name: str) -> int:
        return await self._backends.grants.dismiss(name) if NAME.fullmatch(name) else 0
