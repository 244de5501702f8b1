"""Holds a machine's drives to this worker's limits, whatever its snapshot or its last vmm had.

The disk and the volumes share one limit. The images have another of the same size, so that the
agent and the programs of a sandbox still load while it writes all that it may.
"""

import asyncio
import time

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.host import layout
from caisson_vmm.machines.process import VmmProcess
from caisson_vmm.model.drive_limits import DriveLimit, Rate, busy_drives, shares
from caisson_vmm.serving.drives import traffic

_IMAGE_SHARES = {layout.AGENT: 0.25, layout.TEMPLATE: 0.75}


class DriveThrottle:
    def __init__(self, process: VmmProcess, settings: VmmSettings) -> None:
        self._process = process
        self._limit = Rate(settings.disk_mib_per_second << 20, settings.disk_operations_per_second)
        self._lifted = False
        self._busy: set[str] = set()
        self._counts: dict[str, tuple[int, int] | None] = {}
        self._counted_at = time.monotonic()
        # What the VMM is known to have.
        self._sent: dict[str, DriveLimit] = {}
        self._sending = asyncio.Lock()

    async def apply(self) -> None:
        self._lifted = False
        await self._send()

    async def lift(self) -> None:
        """Until `apply`, so that a guest which is being stopped writes out its cache in time."""
        self._lifted = True
        await self._send()

    def is_outdated(self) -> bool:
        """Call it about once a second, and `update` if so. It notes which drives are busy."""
        if self._sending.locked():
            return False
        if len(in_use := self._in_use()) > 1 and not self._process.driver.groups_drives:
            self._find_busy(in_use)
        return self._wanted() != self._sent

    async def update(self) -> None:
        await self._send()

    def _in_use(self) -> list[str]:
        return [layout.DISK, *layout.VOLUMES[: len(self._process.record.spec.volumes)]]

    def _find_busy(self, drives: list[str]) -> None:
        now, before = time.monotonic(), self._counts
        seconds, self._counted_at = now - self._counted_at, now
        self._counts = {name: traffic(self._process.jail.folder / name) for name in drives}
        used = {}
        for name, new in self._counts.items():
            if new is None:  # The pager does not serve it, so it may always be busy.
                used[name] = self._limit
            elif old := before.get(name):
                used[name] = Rate(new[0] - old[0], new[1] - old[1]).times(1 / seconds)
        self._busy = busy_drives(used, self._limit)

    def _wanted(self) -> dict[str, DriveLimit]:
        total = Rate() if self._lifted else self._limit
        divided = shares(layout.WRITABLE, self._in_use(), self._busy)
        return {
            **{name: DriveLimit("images", self._limit, s) for name, s in _IMAGE_SHARES.items()},
            **{name: DriveLimit("writable", total, s) for name, s in divided.items()},
        }

    async def _send(self) -> None:
        async with self._sending:
            process, wanted = self._process, self._wanted()
            changed = {name: new for name, new in wanted.items() if new != self._sent.get(name)}
            if changed:
                self._sent = {}
                await process.request(process.driver.limit_drives(process.jail, changed))
                self._sent = wanted
