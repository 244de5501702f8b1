"""Has guests drop their page cache. Their balloons then give those pages back to the host."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_proto.guest.v1.agent_pb2 import DropCacheRequest
from caisson_vmm.machines.control import RUNNING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.model.page_cache import drop_is_due

# A command that comes meanwhile shares the CPU with at most one step.
_STEP_BYTES = 32 << 20
_MAX_SECONDS = 30

_dropping: WeakSet[Machine] = WeakSet()


async def drop_page_cache(machine: Machine) -> None:
    """Needs no lock, is no use of the sandbox, and leaves a stopped or busy one alone.

    The host has the memory a few seconds later. A guest may refuse or lie, so measure it there.
    """
    if machine in _dropping:
        return
    _dropping.add(machine)
    try:
        # An older agent lacks the method.
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(_MAX_SECONDS):
                await _drop(machine)
    finally:
        _dropping.discard(machine)


async def _drop(machine: Machine) -> None:
    for _ in range(0, machine.record.spec.shape.memory_mib << 20, _STEP_BYTES):
        if not _runs(machine) or machine.activity.in_use:
            return
        answer = await machine.agent.call(DropCacheRequest(max_bytes=_STEP_BYTES))
        if answer.dropped_bytes < _STEP_BYTES // 4:
            return


def _runs(machine: Machine) -> bool:
    return machine.state == RUNNING and machine.control.cpus_run and not machine.control.stopping


class IdleCaches:
    def __init__(self, tasks: Tasks, after_seconds: float) -> None:
        self._tasks = tasks
        self._after_seconds = after_seconds
        self._dropped_at: WeakKeyDictionary[Machine, float] = WeakKeyDictionary()

    async def step(self, machines: Iterable[Machine]) -> None:
        now = time.monotonic()
        for machine in filter(_runs, machines):
            idle = machine.activity.idle_seconds(running=True)
            since_drop = now - self._dropped_at.get(machine, -math.inf)
            if drop_is_due(idle, since_drop, self._after_seconds):
                self._dropped_at[machine] = now
                self._tasks.spawn(drop_page_cache(machine))
