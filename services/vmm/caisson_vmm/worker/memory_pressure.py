"""Keeps VMs, which were promised more memory than there is, from running the host out of it.

It holds those that `memory_policy` names, and lets them go on. It never ends one. Making room is
the scheduler's work, for which this says how much is lacking.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest, MemoryReport
from caisson_vmm.host.memory import available_memory, memory_for_vms
from caisson_vmm.machines.control import LOST, STARTING
from caisson_vmm.machines.machine import Machine
from caisson_vmm.machines.manager import BASE_PREFIX, MachineManager
from caisson_vmm.machines.page_cache import IdleCaches
from caisson_vmm.model.memory_policy import Pressure, VmMemory, pressure_of
from caisson_vmm.model.resources import capacity_report

log = logging.getLogger(__name__)

# In place of `drop_cache_seconds`, while memory is tight.
_DROP_CACHE_SECONDS = 2
_SAVE_POLL_SECONDS = 0.05


class MemoryGuard:
    def __init__(
        self, machines: MachineManager, tasks: Tasks, settings: VmmSettings, overhead_mib: int
    ) -> None:
        self._machines = machines
        self._tasks = tasks
        self._settings = settings
        self._overhead_mib = overhead_mib
        self._cpus = len(os.sched_getaffinity(0))
        self._baselines: dict[Machine, int] = {}
        self._changing: set[Machine] = set()
        self._saves = 0
        self._next_save = asyncio.Lock()
        usual = settings.drop_cache_seconds
        self._caches = IdleCaches(tasks, usual)
        self._tight_caches = IdleCaches(tasks, min(usual, _DROP_CACHE_SECONDS))

    async def watch(self) -> None:
        """Waits for no guest and no VMM, so that none can hold it up."""
        _, vms, pressure = self._measure()
        before, exhausted = self._baselines, pressure.exhausted
        self._baselines = {
            machine: min(before.get(machine, vm.used), vm.used) if exhausted else vm.used
            for machine, vm in vms.items()
        }
        for machine, vm in vms.items():
            control = machine.control
            if machine in self._changing or self._machines.frozen or not control.launched:
                continue
            growth = vm.used - self._baselines[machine]
            in_operation = machine.state == STARTING or control.stopping
            if control.cpus_run and pressure.must_hold(vm, growth, in_operation):
                log.info("holding for memory", extra={"sandbox": machine.id, "mib": vm.used})
                self._baselines[machine] = vm.used
                self._change(machine, control.hold)
            elif control.held_since is not None and pressure.eased:
                self._change(machine, control.release)
        await asyncio.sleep(pressure.seconds_to_next_look(self._cpus))

    async def drop_caches(self) -> None:
        unreserved = (m for m in self._machines if not m.record.reserve_memory)
        await (self._tight_caches if self.pressure().tight else self._caches).step(unreserved)

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Lets no more saves run at once than the host has memory for."""
        async with self._next_save:
            while not self.pressure().may_save(self._saves):  # noqa: ASYNC110
                await asyncio.sleep(_SAVE_POLL_SECONDS)
            self._saves += 1
        try:
            yield
        finally:
            self._saves -= 1

    def pressure(self) -> Pressure:
        return self._measure()[2]

    def report(self) -> HeartbeatRequest:
        """The part of a heartbeat that says how much fits, and how much is taken."""
        report, vms, pressure = self._measure()
        # One that is starting has yet to take its memory, and a base's VM has no record.
        started = [
            vm for machine, vm in vms.items() if machine.state != STARTING and not vm.internal
        ]
        report.memory.CopyFrom(
            MemoryReport(
                overcommit=self._settings.memory_overcommit,
                in_use_mib=sum(vm.used for vm in vms.values()),
                free_mib=max(pressure.free, 0),
                spare_mib=max(pressure.spare, 0),
                short=pressure.shortfall > 0,
                holding=any(machine.control.held_since is not None for machine in vms),
                measured_vms=len(started),
                measured_mib=sum(vm.size for vm in started),
                measured_reserved_mib=sum(vm.size for vm in started if vm.reserved),
            )
        )
        return report

    def _measure(self) -> tuple[HeartbeatRequest, dict[Machine, VmMemory], Pressure]:
        host_mib = memory_for_vms() >> 20
        offer = capacity_report(self._settings, self._cpus, host_mib, self._overhead_mib)
        vms = {
            machine: machine.memory()._replace(internal=machine.id.startswith(BASE_PREFIX))
            for machine in self._machines
            if machine.state != LOST and not machine.removed
        }
        return offer, vms, pressure_of(vms.values(), offer, host_mib, available_memory() >> 20)

    def _change(self, machine: Machine, step: Callable[[], Awaitable[None]]) -> None:
        async def work() -> None:
            try:
                await step()
            except (CaissonError, OSError):
                if not machine.removed:
                    raise
            finally:
                self._changing.discard(machine)

        self._changing.add(machine)
        self._tasks.spawn(work())
