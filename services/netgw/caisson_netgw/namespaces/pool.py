"""Namespaces made ahead of need, so that creating a network does not wait for the kernel."""

import asyncio
from pathlib import Path
from typing import Self

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_netgw.namespaces.namespace import Namespace

# Whoever took one is starting a VM, and needs the CPU more than its replacement does.
_REFILL_DELAY = 0.25


class NamespacePool:
    def __init__(self, folder: Path, target: int, mib_per_second: int, tasks: Tasks) -> None:
        self._folder = folder
        self._target = target
        self._mib_per_second = mib_per_second
        self._tasks = tasks
        self._ready: list[Namespace] = []
        self._refill: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._refill = self._tasks.spawn(self._fill(0))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._target = 0
        if self._refill:
            await asyncio.wait([self._refill])
        while self._ready:
            await asyncio.to_thread(self._ready.pop().remove)

    async def take(self) -> Namespace:
        namespace = self._ready.pop() if self._ready else await self._make()
        if self._target and (not self._refill or self._refill.done()):
            self._refill = self._tasks.spawn(self._fill(_REFILL_DELAY))
        return namespace

    async def _fill(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while len(self._ready) < self._target:
            self._ready.append(await self._make())

    async def _make(self) -> Namespace:
        try:
            return await asyncio.to_thread(Namespace.make, self._folder, self._mib_per_second)
        except OSError as error:
            raise CaissonError(
                Reason.INTERNAL, f"Cannot make a sandbox's network: {error}. Run `caisson doctor`."
            ) from error
