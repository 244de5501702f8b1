"""Brings chunks into the cache: those that a guest waits for, those it may soon, then the rest."""

import asyncio
import errno
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.tasks import Tasks
from caisson_vmm.host import served
from caisson_vmm.host.disk_budget import DiskBudget, require_space
from caisson_vmm.host.jail import short_path
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.serving.files import File, ServedFiles
from caisson_vmm.store.objects import Objects

log = logging.getLogger(__name__)

_FAILURES = (CaissonError, CorruptError, OSError)
_PREFETCHES_AT_ONCE = 6
_IN_BACKGROUND_AT_ONCE = 4
# The rest is fetched slowly until no guest has waited for this long, to leave starts the bandwidth.
_QUIET_SECONDS = 1
_RETRY_SECONDS, _BACKGROUND_RETRY_SECONDS = 1, 10
# A wait that is shorter, and has met no failure, is a guest's ordinary page fault.
_NOTABLE_SECONDS = 2


@dataclass(eq=False)
class Wait:
    """Of one request to the pager."""

    file: File
    # Of the VMM that asked.
    uid: int
    since: float = field(default_factory=time.monotonic)
    failure: Exception | None = None
    # When the attempt that failed began.
    tried_at: float = 0

    @property
    def cause(self) -> str:
        match self.failure:
            case None:
                return "The store is slow to answer."
            case CaissonError():
                return self.failure.message
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return "The worker's disk is full. Free some space there."
            case CorruptError():
                return f"The store is damaged ({self.failure}). Restore it from a backup."
        return f"The worker cannot keep what it fetches: {self.failure}."


class Fetcher:
    def __init__(self, objects: Objects, files: ServedFiles, tasks: Tasks) -> None:
        self._objects = objects
        self._cache = objects.cache
        self._files = files
        self._tasks = tasks
        self._fetching: dict[bytes, asyncio.Task[Exception | None]] = {}
        self._waits: set[Wait] = set()
        self._prefetches = asyncio.Semaphore(_PREFETCHES_AT_ONCE)
        self._busy_at = 0.0
        self._failed_at: dict[File, float] = {}

    async def listen(self, state: Path) -> asyncio.Server:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.spawn(self._answer(reader, writer))

        (state / served.SOCKET).unlink(missing_ok=True)
        with short_path(state / served.SOCKET) as path:
            return await asyncio.start_unix_server(accept, path, backlog=4096)

    def waits(self) -> list[Wait]:
        """Those that a user should know of."""
        long_ago = time.monotonic() - _NOTABLE_SECONDS
        return [wait for wait in self._waits if wait.failure or wait.since < long_ago]

    def has_room_for(self, new: Iterable[File], in_use: Iterable[File]) -> bool:
        """Or else a guest could fill the disk by reading, and the disk guard would pause others."""
        if not (missing := self._missing(new)):
            return True
        needed = sum((missing | self._missing(in_use)).values())
        return needed + self._objects.keep_free <= self._cache.room

    def _missing(self, files: Iterable[File]) -> dict[bytes, int]:
        chunks = (item for file in set(files) if not file.complete for item in file.chunks.items())
        return {name: size for name, size in chunks if name not in self._cache}

    def prefetch(self, chunks: Mapping[bytes, int]) -> None:
        """In this order. After a failure it leaves them to be asked for."""
        self._busy_at = time.monotonic()
        waiting = iter([item for item in chunks.items() if item[0] not in self._cache])

        async def work() -> None:
            for name, size in waiting:
                async with self._prefetches:
                    if await self._fetch_ahead(name, size):
                        return
                self._busy_at = time.monotonic()

        for _ in range(min(len(chunks), _PREFETCHES_AT_ONCE)):
            self._tasks.spawn(work())

    async def fetch_rest(self, in_use: Callable[[], Iterable[File]]) -> None:
        """Of the files that VMs have, until those need the store no more."""
        now = time.monotonic()
        self._failed_at = {
            file: at for file, at in self._failed_at.items() if now - at < _BACKGROUND_RETRY_SECONDS
        }
        for file in {file for file in in_use() if not file.complete} - self._failed_at.keys():
            await failpoint("vmm.fetch.rest")
            if failures := await self._complete(file):
                self._failed_at[file] = time.monotonic()
                log.warning("cannot fetch all of a VM's file", extra={"error": str(failures[0])})
            else:
                file.complete = True

    async def _complete(self, file: File) -> Sequence[Exception]:
        missing = iter(self._missing([file]).items())
        failures: list[Exception] = []

        async def work() -> None:
            for name, size in missing:
                await asyncio.sleep(self._busy_at + _QUIET_SECONDS - time.monotonic())
                if not self._files.get(file.folder.name):
                    return
                if failure := await self._fetch_ahead(name, size):
                    failures.append(failure)
                    if not isinstance(failure, CorruptError):
                        return

        await asyncio.gather(*(work() for _ in range(_IN_BACKGROUND_AT_ONCE)))
        return failures

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(ValueError, KeyError, ConnectionError):
                file_id, uid, name = (await reader.readline()).decode().split()
                if file := self._files.get(file_id):
                    await self._demand(Wait(file, int(uid)), bytes.fromhex(name), reader.at_eof)
        finally:
            writer.close()

    async def _demand(self, wait: Wait, name: bytes, is_withdrawn: Callable[[], bool]) -> None:
        self._waits.add(wait)
        try:
            while not is_withdrawn():
                self._busy_at = began = time.monotonic()
                failure = await self._fetch(name, wait.file.chunks[name])
                if not failure:
                    self._busy_at = time.monotonic()
                    return
                wait.failure, wait.tried_at = failure, began
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._waits.remove(wait)

    async def _fetch_ahead(self, name: bytes, size: int) -> Exception | None:
        """Unless that could have the disk guard pause a sandbox."""
        try:
            require_space(self._cache.root, self._cache.wants_free)
        except OSError as error:
            return error
        return await self._fetch(name, size)

    async def _fetch(self, name: bytes, size: int) -> Exception | None:
        def fetch() -> Exception | None:
            try:
                if not (self._cache.root / name.hex()).exists():
                    content = self._objects.fetch_chunk(name, size)
                    budget = DiskBudget(self._cache.root, self._objects.keep_free)
                    self._cache.put(name, content, budget)
            except _FAILURES as error:
                return error
            return None

        if name not in self._fetching:
            self._fetching[name] = self._tasks.spawn(asyncio.to_thread(fetch))
            self._fetching[name].add_done_callback(lambda _: self._fetching.pop(name))
        return await asyncio.shield(self._fetching[name])
