"""This worker's right to run its VMs, which keeps a sandbox from being live in two places.

The right is a lease. A heartbeat renews it. When no scheduler answers, so does finding that the
store has no fence for this worker: the control plane may be down, and sandboxes should outlast
that. A scheduler writes the fence, and waits out a lease, before it lets a sandbox go elsewhere.
With neither, the VMs are frozen until one of the two answers.
"""

import asyncio
import json
import logging
import time
from contextlib import suppress

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.files import write_atomically
from caisson_lib.cluster.lease import LeaseFile, uptime
from caisson_lib.settings import Settings
from caisson_vmm.machines.manager import MachineManager
from caisson_vmm.store.buckets.base import Bucket

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_FENCED = "its worker was out of reach for too long"


def fence_key(name: str, incarnation: int) -> str:
    return f"fences/{name}.{incarnation}"


class WorkerLease:
    def __init__(self, settings: Settings, machines: MachineManager, bucket: Bucket) -> None:
        self._name = settings.worker_id
        self._machines = machines
        self._bucket = bucket
        self._file = LeaseFile(settings.home)
        self._path = settings.home.state("vmm") / "tenure.json"
        self._renewed_at = 0.0
        self._frozen: bool | None = None
        self._ending = asyncio.Lock()
        if self._path.exists():
            saved = json.loads(self._path.read_bytes())
            if saved["version"] > _FORMAT_VERSION:
                raise SystemExit(f"{self._path} is from a newer release. Upgrade Caisson.")
            self.incarnation = int(saved["life"])
            self._lease_seconds = float(saved["lease_seconds"])
        else:
            self._save(time.time_ns(), 0)

    async def renew(self, incarnation: int, asked_at: float, lease_seconds: float) -> None:
        """`incarnation` and `asked_at` are from before the question was sent."""
        if incarnation != self.incarnation or asked_at < self._renewed_at or self._ending.locked():
            return
        if lease_seconds != self._lease_seconds:
            self._save(incarnation, lease_seconds)
        self._renewed_at = asked_at
        self._file.extend(asked_at + lease_seconds)
        await self.enforce()

    async def enforce(self) -> None:
        frozen = not self._file.holds()
        # Again at each look while it lasts, since a start may have been under way.
        if frozen or frozen != self._frozen:
            self._machines.set_frozen(frozen)
        if frozen != self._frozen and (frozen or self._frozen) and any(self._machines):
            log.warning("the lease has lapsed" if frozen else "the lease holds again")
        self._frozen = frozen

    async def check_fence(self) -> None:
        incarnation, asked_at = self.incarnation, uptime()
        if not self._lease_seconds or asked_at - self._renewed_at < self._lease_seconds / 3:
            return
        if await asyncio.to_thread(self._bucket.exists, fence_key(self._name, incarnation)):
            await self.end_incarnation(incarnation)
        else:
            await self.renew(incarnation, asked_at, self._lease_seconds)

    async def end_incarnation(self, incarnation: int, next_incarnation: int = 0) -> None:
        """Ends every VM. Their disks stay, for `caisson resume --cold`."""
        async with self._ending:
            if incarnation != self.incarnation:
                return
            log.warning("this worker was fenced, and ends its VMs")
            await self._machines.lose_all(_FENCED)
            self._save(max(incarnation + 1, next_incarnation, time.time_ns()), self._lease_seconds)
        with suppress(CaissonError):
            await asyncio.to_thread(self._bucket.delete, fence_key(self._name, incarnation))

    def _save(self, incarnation: int, lease_seconds: float) -> None:
        saved = {"version": _FORMAT_VERSION, "life": incarnation, "lease_seconds": lease_seconds}
        write_atomically(self._path, json.dumps(saved).encode())
        self.incarnation, self._lease_seconds = incarnation, lease_seconds
