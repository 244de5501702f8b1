"""Tells the scheduler that this worker is there, what it can hold, and what is wrong."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from caisson_lib.base.errors import CaissonError
from caisson_lib.cluster.lease import uptime
from caisson_lib.model.platforms import describe
from caisson_lib.settings import Settings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_vmm.drivers.base import Driver
from caisson_vmm.machines.oom_kills import OomReports
from caisson_vmm.model.driver_choice import DriverChoice
from caisson_vmm.snapshots.bases import MAX_BASES, Bases
from caisson_vmm.worker.health import Health
from caisson_vmm.worker.lease import WorkerLease
from caisson_vmm.worker.memory_pressure import MemoryGuard

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 2
_ANSWER_SECONDS = 5
_MAX_CACHED = 64


@dataclass
class HeartbeatSender:
    fleet: "FleetServiceAsyncStub"
    settings: Settings
    choice: DriverChoice
    driver: Driver
    bases: Bases
    health: Health
    memory: MemoryGuard
    cached_snapshots: Callable[[], Sequence[str]]
    # Only in a cluster.
    lease: WorkerLease | None
    _start_id: str = field(default_factory=lambda: secrets.token_hex(8))
    _platform: str = ""
    _oom_reports: OomReports = field(default_factory=OomReports)

    async def learn_platform(self) -> None:
        """Apart from the heartbeats, since it may have to download the VMM."""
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
        present = (machine.monitor.oom_kills for machine in self.bases.machines)
        report.memory_kills.extend(self._oom_reports.collect(present))
        answer = await self.fleet.Heartbeat(report, timeout=_ANSWER_SECONDS)
        self._oom_reports.sent()
        if self.lease and answer.next_incarnation:
            await self.lease.end_incarnation(report.incarnation, answer.next_incarnation)
        elif self.lease:
            await self.lease.renew(report.incarnation, asked_at, answer.lease_seconds)

    def _report(self) -> HeartbeatRequest:
        settings = self.settings
        report = HeartbeatRequest(
            worker_id=settings.worker_id,
            address=settings.home.socket("vmm"),
            driver=self.choice.driver,
            driver_reason=self.choice.reason,
            emulated=self.choice.emulated,
            templates=self.bases.list_templates(built=False),
            built_templates=self.bases.list_templates(built=True),
            max_bases=MAX_BASES,
            start_id=self._start_id,
            platform=self._platform,
            problem=self.health.problem,
            encrypts=True,
            resizes=True,
        )
        report.MergeFrom(self.memory.report())
        if self.lease:
            report.address, report.port = settings.cluster.advertise, settings.cluster.worker_port
            report.incarnation = self.lease.incarnation
            report.cached_snapshots.extend(self.cached_snapshots()[:_MAX_CACHED])
        return report
