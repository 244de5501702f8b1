"""The worker's gauges."""

import asyncio
import shutil

from prometheus_client import Metric

from caisson_lib.observability.metrics import gauge, gauges
from caisson_lib.settings import Settings
from caisson_vmm.host import layout
from caisson_vmm.machines.control import LOST, PAUSED, RUNNING, STARTING
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.model.driver_choice import DriverChoice
from caisson_vmm.worker.memory_pressure import MemoryGuard

_STATES = {"starting": STARTING, "running": RUNNING, "paused": PAUSED, "lost": LOST}


async def collect_metrics(
    settings: Settings, choice: DriverChoice, machines: MachineManager, memory: MemoryGuard
) -> list[Metric]:
    disk = await asyncio.to_thread(shutil.disk_usage, layout.machines_folder(settings.home))
    states = {name: sum(m.state == state for m in machines) for name, state in _STATES.items()}
    report = memory.report().memory
    held = sum(machine.control.held_since is not None for machine in machines)
    return [
        gauges("machines", "VMs on this worker, warm ones among them.", "state", states),
        gauge("disk_free_bytes", "Free space where VMs' disks are.", disk.free),
        gauge(
            "disk_reserve_bytes",
            "With less free, no sandbox starts.",
            settings.vmm.disk_reserve_mib << 20,
        ),
        gauge("memory_resident_bytes", "Memory that VMs really use.", report.in_use_mib << 20),
        gauge(
            "memory_free_bytes", "What VMs may grow by before some are held.", report.free_mib << 20
        ),
        gauge("held_machines", "VMs that are stopped for want of memory.", held),
        gauge("emulated", "1 if VMs run under software emulation.", choice.emulated),
    ]
