"""The log of each process, and the bounds that the logs share.

A log is a run of blocks. New ones are in memory, and go to the disk once there are enough of them.
Past a bound, the oldest block but the first is cut, and readers are told of the gap.

A reader that must get every byte has a cursor. Nothing after a cursor is cut, and the process waits
rather than run far ahead of it. Otherwise a process waits only for the disk.
"""

import asyncio
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Self

from caisson_guest.model.output_blocks import SKIPPED, Block, Piece, split
from caisson_guest.model.sizing import MIB, LogBounds, bound_logs
from caisson_guest.services.processes.spool import Spool

# So little that a reader which keeps up is served from memory.
LEAD_BYTES = MIB // 2
# Above the second, blocks are saved until the first is left. Above the third, processes wait.
_MEMORY_LOW, _MEMORY_HIGH, MEMORY_LIMIT = 5 * MIB // 4, 2 * MIB, 4 * MIB
# A log may have this much in memory however much the others have, so short answers always pass.
SMALL_BYTES = 4096
READ_BYTES = 64 * 1024
_MAX_FILES = 8192
_RETRY_SECONDS = 1


@dataclass(eq=False)
class Cursor:
    offset: int
    lead: int = LEAD_BYTES
    # On the loop's clock.
    expires: float = math.inf
    # Its reader is not there, but is expected.
    detached: bool = False


class Log:
    def __init__(self, pool: "LogPool") -> None:
        self._pool = pool
        self.blocks: list[Block] = []
        self.cursors: list[Cursor] = []
        self.end = 0
        # What its blocks count for against the bounds, and how much of them is in memory.
        self.cost = 0
        self.memory = 0
        # A reader has had it all, up to the process's exit.
        self.delivered = False
        self._discarded = False

    def room(self) -> int:
        """How much to take from the process next. With none, it has to wait."""
        for cursor in self._live_cursors():
            unread = self.end - cursor.offset
            if unread >= cursor.lead or (unread >= SMALL_BYTES and self._pool.is_overfull):
                return 0
        if self._pool.memory < MEMORY_LIMIT:
            return READ_BYTES
        return SMALL_BYTES if self.memory < SMALL_BYTES else 0

    def when_room(self, callback: Callable[[], None]) -> None:
        self._pool.wait(self, callback)

    def append(self, kind: int, data: bytes) -> None:
        if not self._discarded:
            if not self.blocks or self.blocks[-1].sealed or self.blocks[-1].end < self.end:
                self.blocks.append(Block(self.end))
            else:
                self._pool.count(self, self.blocks[-1], -1)
            self.blocks[-1].append(kind, data)
            self._pool.count(self, self.blocks[-1], 1)
        self.end += len(data)
        while self.cost > self._pool.bounds.each and (block := self.next_to_cut()):
            self._pool.cut(self, block)
        self._pool.settle()

    async def read(self, offset: int, until: int) -> Iterable[Piece]:
        """Some of what lies between two offsets, the second of which is at most the end."""
        index = bisect_right(self.blocks, offset, key=attrgetter("end"))
        block = self.blocks[index] if index < len(self.blocks) else None
        if block is None or block.start > offset:
            return [Piece(SKIPPED, b"", min(block.start, until) if block else until)]
        until = min(until, block.end, offset + 2 * READ_BYTES)
        if block.file is None:
            data = bytes(memoryview(block.data)[offset - block.start : until - block.start])
            return split(block.start, block.switches, offset, data)
        switches, data = await self._pool.spool.load(block, offset, until - offset)
        return split(block.start, switches, offset, data) if data else [Piece(SKIPPED, b"", until)]

    def add_cursor(self, cursor: Cursor) -> None:
        """It takes the place of any reader that was expected."""
        self.cursors = [each for each in self.cursors if not each.detached] + [cursor]
        self.cursors_changed()

    def remove_cursor(self, cursor: Cursor) -> None:
        self.cursors.remove(cursor)
        self.cursors_changed()

    def cursors_changed(self) -> None:
        self._pool.settle()

    def is_unread(self, block: Block) -> bool:
        return any(cursor.offset < block.end for cursor in self._live_cursors())

    def next_to_cut(self) -> Block | None:
        """The first block goes last, since it shows how the process began."""
        keep_first = len(self.blocks) > 2 and self.blocks[0].start == 0
        if len(self.blocks) > keep_first and not self.is_unread(self.blocks[keep_first]):
            return self.blocks[keep_first]
        return None

    def discard(self) -> None:
        """Whatever the process writes later is dropped."""
        self._discarded = True
        for block in self.blocks[::-1]:
            self._pool.cut(self, block)
        self._pool.settle()

    def _live_cursors(self) -> list[Cursor]:
        now = self._pool.loop.time()
        return [cursor for cursor in self.cursors if cursor.expires > now]


class LogPool:
    def __init__(self, bounds: LogBounds, spool: Spool) -> None:
        self.bounds = bounds
        self.spool = spool
        self.loop = asyncio.get_running_loop()
        self.cost = 0
        self.memory = 0
        self._least_cost = max(bounds.total // _MAX_FILES, SMALL_BYTES)
        # Those that have blocks, and the blocks that are in memory, oldest first.
        self._logs: dict[Log, None] = {}
        self._unsaved: dict[Block, Log] = {}
        self._saving = False
        self._full_until = -math.inf
        self._waiting: dict[Log, Callable[[], None]] = {}
        self._retry: asyncio.TimerHandle | None = None

    @classmethod
    def on_disk(cls, folder: str = "/") -> Self:
        disk = os.statvfs(folder)
        bounds = bound_logs(disk.f_blocks * disk.f_frsize)
        # The last of the disk is for the sandbox's own files.
        return cls(bounds, Spool(folder, keep_free_bytes=bounds.each))

    @property
    def is_overfull(self) -> bool:
        return self.cost > self.bounds.total

    def count(self, log: Log, block: Block, sign: int) -> None:
        """Adds a block to the totals, or with -1 takes it out of them."""
        cost = sign * max(block.size, self._least_cost)
        log.cost += cost
        self.cost += cost
        if block.file is None:
            log.memory += sign * block.size
            self.memory += sign * block.size
            self._unsaved[block] = log
        self._logs[log] = None

    def cut(self, log: Log, block: Block) -> None:
        self.count(log, block, -1)
        self._unsaved.pop(block, None)
        log.blocks.remove(block)
        if not log.blocks:
            del self._logs[log]
        if block.file is not None:
            self.spool.discard(block.file)

    def wait(self, log: Log, callback: Callable[[], None]) -> None:
        self._waiting[log] = callback
        self._plan_retry()

    def settle(self) -> None:
        """Brings the logs within their bounds, and lets processes go on that now have room."""
        if self.is_overfull:
            self._cut_to_total()
        if self.memory > _MEMORY_HIGH and not self._saving:
            self._free_memory()
        for log in [log for log in self._waiting if log.room()]:
            self._waiting.pop(log)()

    def _cut_to_total(self) -> None:
        """The longest log gives way, and first any long one that has been read."""
        candidates = list(self._logs)
        while self.is_overfull and candidates:
            log = max(candidates, key=lambda log: (log.delivered and len(log.blocks) > 2, log.cost))
            if block := log.next_to_cut():
                self.cut(log, block)
            else:
                candidates.remove(log)

    def _free_memory(self) -> None:
        """Large blocks go first, so that a slow process's log is not spread over many files."""
        disk_is_full = self.loop.time() < self._full_until
        excess, chosen = self.memory - _MEMORY_LOW, []
        for block in sorted(self._unsaved, key=lambda each: -min(each.size, 2 * READ_BYTES)):
            if excess > 0 and not (disk_is_full and self._unsaved[block].is_unread(block)):
                block.sealed = True
                chosen.append(block)
                excess -= block.size
        if disk_is_full:
            for block in chosen:
                self.cut(self._unsaved[block], block)
        else:
            self.spool.save(chosen, partial(self._saved, chosen))
            self._saving = True

    def _saved(self, blocks: list[Block], files: list[int]) -> None:
        self._saving = False
        if len(files) < len(blocks):
            self._full_until = self.loop.time() + _RETRY_SECONDS
        for block, file in zip(blocks, files, strict=False):
            if log := self._unsaved.pop(block, None):
                log.memory -= block.size
                self.memory -= block.size
                block.move_to(file)
            else:
                self.spool.discard(file)
        self.settle()

    def _plan_retry(self) -> None:
        """A cursor expires with no event to say so."""

        def retry() -> None:
            self._retry = None
            self.settle()
            self._plan_retry()

        if self._waiting and not self._retry:
            self._retry = self.loop.call_later(_RETRY_SECONDS, retry)
