"""Closes the difference between records and workers, and acts on idle timers."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.machine_pb2 import MachineRef, MachineStatus
from caisson_scheduler.controllers import drain
from caisson_scheduler.db import pools, sandboxes, workers
from caisson_scheduler.model import drift
from caisson_scheduler.model.placement import Worker
from caisson_scheduler.model.states import Action
from caisson_scheduler.operations.begin import Call, Transitions
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.retry import is_outage
from caisson_scheduler.operations.runner import Operations
from caisson_scheduler.operations.work_queue import Jobs
from caisson_scheduler.operations.worker_cache import own_share

log = logging.getLogger(__name__)

_MANY = 256
_SHORT_REST_SECONDS = 5
_SPREAD = 0.8


class Reconciler:
    def __init__(self, backends: Backends, operations: Operations, moves: Transitions) -> None:
        self._backends = backends
        self._operations = operations
        self._moves = moves
        self._next_wake = 0.0
        # Repairs must not queue behind work that stores or starts whole VMs.
        self._repairs = Jobs(backends.tasks, _MANY, _SHORT_REST_SECONDS)
        self._heavy = Jobs(backends.tasks, backends.settings.parallel_machines)
        self._moving = Jobs(
            backends.tasks, backends.settings.parallel_machines, _SHORT_REST_SECONDS
        )

    async def round(self) -> None:
        backends = self._backends
        async with backends.database.connection() as connection:
            busy = await sandboxes.busy(connection, backends.presence.number)
            to_wake = await sandboxes.to_wake(connection)
            known = await backends.fleet.recent(connection)
            own = await own_share(connection, known, backends.presence.number)
            stranded = await sandboxes.stranded(connection) if backends.cluster.enabled else []
        for sandbox_id, operation_id in busy:
            if not self._operations.is_driving(operation_id):
                self._repairs.start(operation_id, partial(self._finish, sandbox_id), "taken over")
        online = [worker for worker in own if worker.online]
        for index, worker in enumerate(online):
            # Spread out, so that calls never queue behind a hundred surveys.
            delay = backends.settings.reconcile_seconds * _SPREAD * index / len(online)
            self._repairs.start(worker.report.address, partial(self._survey_after, delay, worker))
            if worker.draining:
                self._repairs.start(("drain", worker.id), partial(self._drain, worker))
        for sandbox_id, turn, worker_id in stranded:
            call = Call(Action.LOSE, reason=f"worker {worker_id} is lost")
            self._start(worker_id, sandbox_id, turn, call)
        # Shuffled, so that those which fit nowhere hold up no others.
        for sandbox_id, turn in random.sample(list(to_wake.items()), len(to_wake)):
            if online:
                self._heavy.start(sandbox_id, partial(self._wake, sandbox_id, turn))

    def _start(self, worker_id: str, sandbox_id: str, turn: int, call: Call) -> None:
        jobs = self._heavy if call.action is Action.SUSPEND else self._repairs
        work = partial(self._moves.perform_if_untouched, sandbox_id, turn, call)
        jobs.start((sandbox_id, call.action), work, worker_id)

    async def _finish(self, sandbox_id: str) -> None:
        if sandbox := await self._operations.read(sandbox_id):
            await self._operations.take_over(sandbox, patience=0)

    async def _wake(self, sandbox_id: str, turn: int) -> None:
        if time.monotonic() < self._next_wake:
            return
        clustered = self._backends.cluster.enabled
        call = Call(Action.RESUME, healthy_only=clustered)
        try:
            await self._moves.perform_if_untouched(sandbox_id, turn, call)
        except CaissonError as error:
            if error.reason in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED):
                raise
            # The store may come back, and another worker may join.
            if error.reason == Reason.STORE_UNAVAILABLE or (
                clustered and error.reason == Reason.NO_CAPACITY
            ):
                self._next_wake = time.monotonic() + _SHORT_REST_SECONDS
                return
            when = "after its worker was drained" if clustered else "when Caisson started"
            async with self._backends.database.connection() as connection:
                reason = f"it could not be resumed {when}: {error.message}"
                await sandboxes.stay_suspended(connection, sandbox_id, reason)

    async def _drain(self, worker: Worker) -> None:
        async with self._backends.database.connection() as connection:
            its = await sandboxes.on_worker(connection, worker.id)
            known = await self._backends.fleet.recent(connection)
        # A few at a time, so that the next are chosen in the knowledge of where these went.
        for sandbox in drain.movable(worker, its, known)[
            : self._backends.settings.parallel_machines
        ]:
            call = drain.move_off(worker)
            work = partial(self._moves.perform_if_untouched, sandbox.id, sandbox.turn, call)
            self._moving.start(sandbox.id, work)

    async def _survey_after(self, seconds: float, worker: Worker) -> None:
        await asyncio.sleep(seconds)
        await self.survey(worker)

    async def survey(self, worker: Worker) -> None:
        """`worker` must have been read before this call, like the claims. See `drift`."""
        database, address = self._backends.database, worker.report.address
        async with database.connection() as connection:
            claims = await sandboxes.claims(connection, worker.id)
        machines = await self._machines_on(worker)
        for repair in drift.repairs(claims, machines):
            call = Call(
                repair.action, reason=repair.reason, min_idle_seconds=repair.min_idle_seconds
            )
            self._start(worker.id, repair.claim.id, repair.claim.turn, call)
        alive = {status.machine.sandbox_id for status in machines if not drift.has_ended(status)}
        dead = [warm.id for warm in worker.warm if warm.ready and warm.id not in alive]
        if not dead and not drift.strays(claims, [warm.id for warm in worker.warm], machines):
            return
        async with database.connection() as connection:
            await pools.remove(connection, dead)
            # In this order, so that a VM which is claimed between the two reads is in one.
            warm_ids = await pools.ids_on(connection, worker.id)
            claims = await sandboxes.claims(connection, worker.id)
        strays = drift.strays(claims, warm_ids, machines)
        results = await asyncio.gather(
            *(self._destroy(address, stray) for stray in strays), return_exceptions=True
        )
        for result in results:
            if result is not None:
                raise result

    async def _machines_on(self, worker: Worker) -> Sequence[MachineStatus]:
        """Also notes whether it can be reached. One failure will do: a call waits to connect."""
        try:
            machines = await self._backends.machines.all_on(worker.report.address)
        except CaissonError as error:
            await self._note_unreachable(worker, is_outage(error))
            raise
        await self._note_unreachable(worker, False)
        return machines

    async def _note_unreachable(self, worker: Worker, unreachable: bool) -> None:
        if unreachable != worker.unreachable:
            async with self._backends.database.connection() as connection:
                await workers.set_unreachable(connection, worker.id, unreachable)

    async def _destroy(self, address: str, stray: MachineRef) -> None:
        log.info("destroying a machine that no record claims", extra={"id": stray.sandbox_id})
        await self._backends.machines.destroy_unclaimed(address, stray)
