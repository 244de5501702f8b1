"""Acts on timers. Each kind of work on each worker has its own queue, so none waits for another."""

import asyncio
from functools import partial

from caisson_lib.database import Connection
from caisson_scheduler.db import RacedError, leases, schedulers, timers
from caisson_scheduler.model.records import Operation, Sandbox
from caisson_scheduler.model.states import Action
from caisson_scheduler.operations.begin import Call, Transitions
from caisson_scheduler.operations.deps import Backends
from caisson_scheduler.operations.work_queue import Jobs

_PAGE = 1000


async def _unless_renewed(
    connection: Connection, sandbox: Sandbox, operation: Operation
) -> Operation:
    """A renewal takes no turn, and may have come while the delete was queued."""
    if not await leases.has_lapsed(connection, sandbox.id):
        raise RacedError
    return operation


_LAPSE = Call(Action.DELETE, reason="its client stopped renewing its lease", detail=_unless_renewed)


class TimerJobs:
    def __init__(self, backends: Backends, moves: Transitions) -> None:
        self._backends = backends
        self._moves = moves
        self._jobs = Jobs(backends.tasks, backends.settings.parallel_machines)
        self._living: list[int] = []

    async def find_replicas(self) -> None:
        async with self._backends.database.connection() as connection:
            self._living = await schedulers.living(connection)

    async def expire(self) -> None:
        """Acts on the timers that have fallen, and sleeps until the next one or the next round."""
        pause, number = self._backends.settings.reconcile_seconds, self._backends.presence.number
        living = self._living if number in self._living else [number]
        share = timers.Share(living.index(number), len(living))
        try:
            # Those that are queued, or rest after a failure, would fill the page.
            taken = [str(name) for name in self._jobs]
            async with self._backends.database.connection() as connection:
                coming = await timers.expiring(connection, pause, share, taken, _PAGE)
                # One replica will do. If it dies, another is the first.
                lapsed = [] if share.part else await leases.lapsed(connection, taken, _PAGE)
            for sandbox_id, turn, worker_id, stores_volumes in lapsed:
                work = partial(self._moves.perform_if_untouched, sandbox_id, turn, _LAPSE)
                self._jobs.start(sandbox_id, work, (worker_id, Action.DELETE, stores_volumes))
            for each in coming:
                if each.seconds_left > 0:
                    pause = min(pause, each.seconds_left)
                    continue
                action, reason, disks_only = each.expiry
                call = Call(action, reason=reason, disks_only=disks_only)
                work = partial(self._moves.perform_if_untouched, each.id, each.turn, call)
                self._jobs.start(each.name, work, (each.worker_id, action, each.stores_volumes))
            if len(coming) == _PAGE and coming[-1].seconds_left <= 0:
                pause = 0
        finally:
            await asyncio.sleep(pause)
