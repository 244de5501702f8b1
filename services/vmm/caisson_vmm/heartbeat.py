"""Tells the scheduler that this worker is there, and what it can hold."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from caisson_lib.errors import CaissonError
from caisson_lib.settings import Settings
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.worker_pb2 import Capacity
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_vmm.bases import Bases
from caisson_vmm.drivers.choice import Choice

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
# Firecracker's limit.
_MAX_CPUS = 32


def capacity(settings: VmmSettings) -> Capacity:
    """By default a fifth of the memory is left for the host and for the VMMs themselves."""
    memory_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return Capacity(
        cpus=min(settings.cpus or len(os.sched_getaffinity(0)), _MAX_CPUS),
        memory_mib=settings.memory_mib or memory_mib * 4 // 5,
        sandboxes=settings.max_sandboxes,
        disk_mib=settings.max_disk_mib,
    )


async def send_heartbeats(
    fleet: "FleetServiceAsyncStub", settings: Settings, choice: Choice, bases: Bases
) -> None:
    while True:
        bases.changed.clear()
        try:
            await fleet.Heartbeat(
                HeartbeatRequest(
                    worker_id=settings.vmm.worker_id,
                    address=settings.home.socket("vmm"),
                    driver=choice.driver,
                    driver_reason=choice.reason,
                    emulated=choice.emulated,
                    capacity=capacity(settings.vmm),
                    templates=bases.offers(built=False),
                    built_templates=bases.offers(built=True),
                )
            )
        except CaissonError as error:
            log.warning("heartbeat failed", extra={"error": error.message})
        with suppress(TimeoutError):
            await asyncio.wait_for(bases.changed.wait(), _PERIOD_SECONDS)
