"""The bytes that each tenant has in the store, as the last garbage collection counted them."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from caisson_lib.base.errors import CaissonError
from caisson_lib.database import Database
from caisson_proto.api.v1.quota_pb2 import ScopeUsage
from caisson_proto.vmm.v1.store_pb2 import GetSweepReportRequest, SweepReport
from caisson_scheduler.clients.vmm import VmmClient
from caisson_scheduler.db import tenant_keys
from caisson_scheduler.placement.worker_cache import WorkerCache

_FRESH_SECONDS = 1
# Usage is still answered while the workers or the bucket are away, with the last figures.
_ANSWER_SECONDS = 2
_RETRY_SECONDS = 30


@dataclass
class StoredBytes:
    database: Database
    vmm: VmmClient
    worker_cache: WorkerCache
    _report: SweepReport = field(default_factory=SweepReport)
    _not_before: float = -math.inf

    async def fill_in(self, usages: Iterable[ScopeUsage]) -> None:
        """A tenant's scopes share their chunks, so those below it get no figure."""
        if not (wanted := [usage for usage in usages if "/" not in usage.scope]):
            return
        await self._refresh()
        if not (report := self._report).time:
            return
        owners = await self.database.query(tenant_keys.owners, [each.scope for each in wanted])
        for usage in wanted:
            own = (
                report.stored_bytes.get(owners[usage.scope].hex(), 0)
                if usage.scope in owners
                else 0
            )
            usage.stored_bytes = own if usage.scope else sum(report.stored_bytes.values())
            usage.stored_time.FromMilliseconds(int(report.time * 1000))

    async def _refresh(self) -> None:
        if time.monotonic() < self._not_before:
            return
        self._not_before = time.monotonic() + _RETRY_SECONDS
        with suppress(CaissonError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                address = await self.database.query(self.worker_cache.any_current_address)
                answer = await self.vmm.objects(address).GetSweepReport(GetSweepReportRequest())
            self._report, self._not_before = answer.report, time.monotonic() + _FRESH_SECONDS
