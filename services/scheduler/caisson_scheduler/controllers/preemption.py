"""Makes room on a worker that is short of memory."""

from collections.abc import Sequence
from functools import partial

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_proto.vmm.v1.machine_pb2 import ListMachinesResponse
from caisson_scheduler.controllers.work_queue import WorkQueue
from caisson_scheduler.engine.lifecycle import Lifecycle
from caisson_scheduler.model.drift import VmRecord
from caisson_scheduler.model.preemption import IDLE_SECONDS, PREEMPTED, Preempted, Relief, relief
from caisson_scheduler.model.worker import Worker
from caisson_scheduler.operations.suspend import Suspend

_BACKOFF_SECONDS = 10


class Preemptor:
    def __init__(self, lifecycle: Lifecycle, tasks: Tasks, at_once: int) -> None:
        self._lifecycle = lifecycle
        self._jobs = WorkQueue(tasks, at_once, _BACKOFF_SECONDS)
        self._leaving: set[str] = set()

    def relieve(
        self, worker: Worker, records: Sequence[VmRecord], listed: ListMachinesResponse
    ) -> Relief:
        """Begins to suspend the sandboxes. The warm VMs are left for the caller to drop."""
        if not listed.memory_shortfall_mib:
            return Relief([], [])
        passed_over = set(self._jobs)
        chosen = relief(
            listed.memory_shortfall_mib,
            listed.machines,
            [record for record in records if record.id not in passed_over],
            {warm.id for warm in worker.warm if warm.ready},
            self._leaving,
        )
        for record, doing in chosen.sandboxes:
            self._leaving.add(record.id)
            self._jobs.start(record.id, partial(self._suspend, record, doing), worker.id)
        return chosen

    async def _suspend(self, record: VmRecord, doing: Preempted) -> None:
        idle_seconds = IDLE_SECONDS if doing is Preempted.IDLE else 0
        draft = Suspend(reason=PREEMPTED, preempted=doing, min_idle_seconds=idle_seconds)
        try:
            await self._lifecycle.perform_if_unchanged(record.id, record.version, draft)
        except CaissonError as error:
            if error.reason != Reason.WRONG_STATE:  # A call has come since.
                raise
        finally:
            self._leaving.discard(record.id)
