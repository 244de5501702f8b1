"""Runs the store's collector in the background, once something may have become garbage."""

import asyncio
import time
from collections.abc import Callable, Collection

from caisson_vmm.store.objects import Objects

# A collection loads the disk or the bucket, so it gets no more than this share of the time.
_DUTY = 0.02


class GcLoop:
    def __init__(self, objects: Objects, images_in_use: Callable[[], Collection[str]]) -> None:
        self._objects = objects
        self._images_in_use = images_in_use
        self._wanted = True  # The last vmm may have died while it wrote.
        self._not_before = 0.0
        self._ran_at = 0.0

    def request(self) -> None:
        self._wanted = True

    async def step(self) -> None:
        started = time.monotonic()
        if period := self._objects.gc_seconds:
            # Garbage in a bucket must wait in any case, so a request brings nothing forward.
            self._wanted = not self._ran_at or started - self._ran_at >= period
        else:
            self._wanted |= self._objects.report_is_stale
        if self._wanted and started >= self._not_before:
            await self.run()

    async def run(self, even_if_early: bool = False) -> None:
        self._wanted, self._ran_at = False, (started := time.monotonic())
        images = self._objects.image_objects(self._images_in_use())
        if not await asyncio.to_thread(self._objects.collect_garbage, images, even_if_early):
            self._wanted = True
        self._not_before = started + (time.monotonic() - started) / _DUTY
