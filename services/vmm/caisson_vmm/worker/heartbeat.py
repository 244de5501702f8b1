"""Tells the scheduler that this worker is there, what it can hold, and what is wrong."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError
from caisson_lib.cluster.lease import uptime
from caisson_lib.model.platforms import describe
from caisson_lib.settings import Settings
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.api.v1.worker_pb2 import Capacity
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_vmm.drivers.base import Driver
from caisson_vmm.drivers.detect import Choice
from caisson_vmm.host.delegation import memory_for_vms
from caisson_vmm.machines.oom_kills import Reports
from caisson_vmm.snapshots.bases import MAX_BASES, Bases
from caisson_vmm.worker.health import Health
from caisson_vmm.worker.lease import Tenure

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
_ANSWER_SECONDS = 5
_MAX_CACHED = 64
# Firecracker's limit.
_MAX_CPUS = 32


def holding(settings: VmmSettings, host_mib: int, overhead_mib: int) -> HeartbeatRequest:
    """The part of a report that says how much fits. A `memory_mib` that is set is the only bound.

    By default guests get four fifths of the memory, and less if they are many and small: with
    their VMMs they leave a sixteenth, for their page tables and for the host.
    """
    limit_mib = 0 if settings.memory_mib else host_mib * 15 // 16
    usual_mib = max(min(host_mib * 4 // 5, limit_mib - overhead_mib), 0)
    capacity = Capacity(
        cpus=min(settings.cpus or len(os.sched_getaffinity(0)), _MAX_CPUS),
        memory_mib=settings.memory_mib or usual_mib,
        sandboxes=settings.max_sandboxes,
        disk_mib=settings.max_disk_mib,
    )
    return HeartbeatRequest(
        capacity=capacity, memory_limit_mib=limit_mib, overhead_mib=overhead_mib
    )


@dataclass
class Heart:
    fleet: "FleetServiceAsyncStub"
    settings: Settings
    choice: Choice
    driver: Driver
    bases: Bases
    health: Health
    cached_snapshots: Callable[[], Sequence[str]]
    # Only in a cluster.
    tenure: Tenure | None
    _start_id: str = field(default_factory=lambda: secrets.token_hex(8))
    _platform: str = ""
    _memory_kills: Reports = field(default_factory=Reports)

    async def learn_platform(self) -> None:
        """Apart from the beats, since it may have to download the VMM."""
        if not self._platform:
            self._platform = describe(await self.driver.prepare(lambda _: None))

    async def beat(self) -> None:
        self.bases.changed.clear()
        try:
            await self._send()
        except CaissonError as error:
            log.warning("heartbeat failed", extra={"error": error.message})
        except Exception:
            log.exception("heartbeat failed")
        with suppress(TimeoutError):
            await asyncio.wait_for(self.bases.changed.wait(), _PERIOD_SECONDS)

    async def _send(self) -> None:
        report, asked_at = self._report(), uptime()
        present = (machine.memory_kills for machine in self.bases.machines)
        report.memory_kills.extend(self._memory_kills.collect(present))
        answer = await self.fleet.Heartbeat(report, timeout=_ANSWER_SECONDS)
        self._memory_kills.sent()
        if self.tenure and answer.next_life:
            await self.tenure.end_life(report.life, answer.next_life)
        elif self.tenure:
            self.tenure.renew(report.life, asked_at, answer.lease_seconds)

    def _report(self) -> HeartbeatRequest:
        settings = self.settings
        report = HeartbeatRequest(
            worker_id=settings.worker_id,
            address=settings.home.socket("vmm"),
            driver=self.choice.driver,
            driver_reason=self.choice.reason,
            emulated=self.choice.emulated,
            templates=self.bases.offers(built=False),
            built_templates=self.bases.offers(built=True),
            max_bases=MAX_BASES,
            start_id=self._start_id,
            platform=self._platform,
            problem=self.health.problem,
        )
        report.MergeFrom(holding(settings.vmm, memory_for_vms() >> 20, self.driver.overhead_mib))
        if self.tenure:
            report.address, report.port = settings.cluster.advertise, settings.cluster.worker_port
            report.life = self.tenure.life
            report.cached_snapshots.extend(self.cached_snapshots()[:_MAX_CACHED])
        return report
