"""Pins keep the chunks that a worker's VMs are made of, also once their snapshot is deleted.

A pin is named after its worker and its chunks, so forks share one. The collector takes one that has
not been written for a long time to have no worker.
"""

import asyncio
import hashlib
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from caisson_lib.base.locks import Locks
from caisson_vmm.store.manifests import PIN_PREFIX
from caisson_vmm.store.objects import Objects

RENEWAL_SECONDS = 24 * 3600


@dataclass
class _Pin:
    chunks: Collection[bytes]
    users: int = 0
    written_at: float = -math.inf


class Pins:
    """The id of no chunks is empty, and the methods do nothing for it."""

    def __init__(self, objects: Objects, worker_id: str) -> None:
        self._objects = objects
        self._prefix = f"{PIN_PREFIX}{worker_id}-"
        self._pins: dict[str, _Pin] = {}
        self._locks = Locks()

    def id_of(self, chunks: Collection[bytes]) -> str:
        digest = hashlib.sha256(b"".join(sorted(chunks))).hexdigest()[:32]
        return self._prefix + digest if chunks else ""

    def add(self, pin_id: str, chunks: Collection[bytes]) -> None:
        if pin_id:
            self._pins.setdefault(pin_id, _Pin(chunks)).users += 1

    async def write(self, pin_id: str) -> None:
        """Unless that was done lately."""
        async with self._locks.of(pin_id):
            pin = self._pins.get(pin_id)
            if pin and abs(time.time() - pin.written_at) >= RENEWAL_SECONDS:
                await asyncio.to_thread(self._objects.pin, pin_id, pin.chunks)
                pin.written_at = time.time()

    async def renew(self) -> None:
        for pin_id in list(self._pins):
            await self.write(pin_id)

    async def release(self, pin_id: str) -> bool:
        """Undoes an `add`, unless it raises. True if that was the last."""
        async with self._locks.of(pin_id):
            pin = self._pins[pin_id]
            if last := pin.users == 1:
                pin.written_at = -math.inf
                await asyncio.to_thread(self._objects.release, pin_id)
            pin.users -= 1
            if not pin.users:
                del self._pins[pin_id]
            return last
