"""A build's blobs while they are on the host: a few are fetched at once, and each by one task."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from caisson_vmm.builds.scratch import Scratch, too_large

# As Docker's `max-concurrent-downloads`.
AT_ONCE = 3
Fill = Callable[[IO[bytes]], Awaitable[None]]


@dataclass
class _Download:
    file: IO[bytes]
    size: int
    task: asyncio.Task[None]
    readers: int = 0


class Downloads:
    """A blob's file lasts until its last reader is done, or else until `close`."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self._held: dict[Hashable, _Download] = {}
        # A blob that was not fetched ahead, such as a configuration, waits for no layer that was.
        self._ahead, self._wanted = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)

    def start(self, key: Hashable, size: int, fill: Fill) -> None:
        """Fetches ahead, if there is room. A failure waits for `open`."""
        room = self.scratch.limit - sum(each.size for each in self._held.values())
        if key not in self._held and size <= room:
            self._begin(key, size, fill, self._ahead)

    @asynccontextmanager
    async def open(self, key: Hashable, size: int, fill: Fill) -> AsyncIterator[IO[bytes]]:
        if size > self.scratch.limit:
            raise too_large("A layer", self.scratch.limit)
        download = self._held.get(key) or self._begin(key, size, fill, self._wanted)
        download.readers += 1
        try:
            await asyncio.shield(download.task)
            with Path(download.file.name).open("rb") as file:
                yield file
        finally:
            download.readers -= 1
            if not download.readers and self._held.get(key) is download:
                await _end([self._held.pop(key)])

    async def close(self) -> None:
        held, self._held = self._held, {}
        await _end(list(held.values()))

    def _begin(self, key: Hashable, size: int, fill: Fill, slots: asyncio.Semaphore) -> _Download:
        file = tempfile.NamedTemporaryFile(dir=self.scratch.folder)  # noqa: SIM115

        async def run() -> None:
            async with slots:
                await fill(file)
                file.flush()

        self._held[key] = _Download(file, size, asyncio.create_task(run()))
        return self._held[key]


async def _end(downloads: list[_Download]) -> None:
    for download in downloads:
        download.task.cancel()
    try:
        await asyncio.gather(*(each.task for each in downloads), return_exceptions=True)
    finally:
        for download in downloads:
            download.file.close()
