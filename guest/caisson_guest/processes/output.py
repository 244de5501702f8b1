"""What is retained of each process's output. No I/O.

A log is a run of chunks, stdout and stderr in the order that they came, with a mark at the furthest
point that any reader has reached:

    dropped | read, and kept in case it was lost on the way | unread
          start                                           mark      end

Unread output makes the process wait once there is enough of it. All logs share one budget, and
when that runs out they give up what is least likely to be missed.
"""

from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

STDOUT, STDERR, SKIPPED = range(3)

MAX_UNREAD = 2 * 1024 * 1024
# More than the buffers between here and a client hold.
MAX_HISTORY = 12 * 1024 * 1024
# A process may have this much unread however much the others have.
MIN_UNREAD = 16 * 1024
# The memory that a chunk takes besides its bytes.
CHUNK_OVERHEAD = 160
_SMALL_CHUNK = 4096


class Piece(NamedTuple):
    kind: int
    data: bytes
    end: int


class OutputBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.retained = 0
        # The part of `retained` that cannot be dropped.
        self.pinned = 0
        # Oldest first.
        self.logs: dict[OutputLog, None] = {}
        # Logs that wait for room, which another log may be the one to make.
        self.waiting: dict[OutputLog, Callable[[], None]] = {}

    def enforce(self) -> None:
        if self.retained <= self.limit:
            return
        # Well below the limit, so that this search is rare.
        target = self.limit * 7 // 8
        ended = [log for log in self.logs if log.ended]
        running = sorted((log for log in self.logs if not log.ended), key=lambda log: -log.size)
        for logs, unread_too in ((ended, False), (running, False), (running + ended, True)):
            for log in logs:
                if self.retained <= target:
                    return
                log.shed(self.retained - target, unread_too)

    def wake(self) -> None:
        for log in [log for log in self.waiting if log.has_room]:
            self.waiting.pop(log)()


class OutputLog:
    def __init__(
        self, budget: OutputBudget, drop_unread: bool, drop_unattended: bool = False
    ) -> None:
        self._budget = budget
        self._drop_unread = drop_unread
        self._drop_unattended = drop_unattended
        # Each is its offset, its kind and its bytes.
        self._chunks: list[tuple[int, int, bytes]] = []
        self._mark = 0
        self._readers = 0
        self._unread = 0
        self._pinned = 0
        self.size = 0
        self.end = 0
        self.ended = False
        budget.logs[self] = None

    @property
    def start(self) -> int:
        return self._chunks[0][0] if self._chunks else self.end

    @property
    def has_unread(self) -> bool:
        return self._unread > 0

    @property
    def _drops(self) -> bool:
        return self._drop_unread or (self._drop_unattended and not self._readers)

    @property
    def has_room(self) -> bool:
        if self._drops or self._unread < MIN_UNREAD:
            return True
        return self._unread < MAX_UNREAD and self._budget.pinned < self._budget.limit // 2

    def when_room(self, callback: Callable[[], None]) -> None:
        self._budget.waiting[self] = callback

    def append(self, kind: int, data: bytes) -> None:
        last = self._chunks[-1] if self._chunks else None
        if last and last[1] == kind and len(last[2]) + len(data) <= _SMALL_CHUNK:
            self._chunks[-1] = (last[0], kind, last[2] + data)
        else:
            self._chunks.append((self.end, kind, data))
        self.end += len(data)
        self._account()
        if self.size > MAX_UNREAD + MAX_HISTORY:
            self.shed(MAX_UNREAD // 4, unread_too=True)
        self._budget.enforce()

    def read(self, offset: int, limit: int) -> Piece | None:
        """Gives output of one kind from an offset on, or None if there is none yet."""
        if offset >= self.end:
            return None
        if offset < self.start:
            return Piece(SKIPPED, b"", self.start)
        index = self._index(offset)
        kind = self._chunks[index][1]
        parts = []
        while limit and index < len(self._chunks) and self._chunks[index][1] == kind:
            begins, _, data = self._chunks[index]
            parts.append(part := data[offset - begins : offset - begins + limit])
            offset += len(part)
            limit -= len(part)
            index += 1
        self.mark_read(offset)
        return Piece(kind, b"".join(parts), offset)

    def mark_read(self, offset: int) -> None:
        if offset > self._mark:
            self._mark = min(offset, self.end)
            self._account()

    def count_reader(self, change: int) -> None:
        self._readers += change
        self._account()

    def finish(self) -> None:
        self.ended = True
        self._budget.waiting.pop(self, None)
        self._account()

    def discard(self) -> None:
        self._chunks.clear()
        self.finish()
        self._budget.logs.pop(self, None)

    def shed(self, amount: int, unread_too: bool) -> None:
        """Drops about this much from the front, but nothing that is pinned."""
        keep_from = self.end if unread_too and not self._pinned else self._mark
        count = 0
        for begins, _, data in self._chunks:
            if amount <= 0 or begins + len(data) > keep_from:
                break
            amount -= len(data) + CHUNK_OVERHEAD
            count += 1
        del self._chunks[:count]
        self._account()

    def _index(self, offset: int) -> int:
        return bisect_right(self._chunks, offset, key=itemgetter(0)) - 1

    def _size_from(self, offset: int) -> int:
        offset = max(offset, self.start)
        if offset >= self.end:
            return 0
        return self.end - offset + CHUNK_OVERHEAD * (len(self._chunks) - self._index(offset))

    def _account(self) -> None:
        size = self.end - self.start + CHUNK_OVERHEAD * len(self._chunks)
        self._unread = self._size_from(self._mark)
        awaited = not self._drops and (self._readers or not self.ended)
        pinned = self._unread if awaited else 0
        freed = pinned < self._pinned
        self._budget.retained += size - self.size
        self._budget.pinned += pinned - self._pinned
        self.size, self._pinned = size, pinned
        if freed and self._budget.waiting:
            self._budget.wake()
