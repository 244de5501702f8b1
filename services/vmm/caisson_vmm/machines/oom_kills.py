"""The processes that a guest's kernel has killed for lack of memory, on their way to an event.

The guest can claim any number, so a machine makes one report a minute at most.
"""

import time
from collections.abc import Iterable

from caisson_proto.scheduler.v1.fleet_pb2 import MemoryKillReport

SPACING_SECONDS = 60
_MAX_COUNT = 1_000_000


class OomKills:
    def __init__(self, sandbox_id: str) -> None:
        self.sandbox_id = sandbox_id
        self._unreported = 0
        self._reported_at = float("-inf")

    def note(self, count: int) -> None:
        self._unreported = min(self._unreported + count, _MAX_COUNT)

    def take(self, now: float) -> MemoryKillReport | None:
        if not self._unreported or now - self._reported_at < SPACING_SECONDS:
            return None
        report = MemoryKillReport(sandbox_id=self.sandbox_id, count=self._unreported)
        report.time.GetCurrentTime()
        self._unreported, self._reported_at = 0, now
        return report


class OomReports:
    """A worker's reports, each kept until a heartbeat that carried it has been answered."""

    def __init__(self) -> None:
        self._watched: set[OomKills] = set()
        self._unsent: dict[str, MemoryKillReport] = {}

    def collect(self, present: Iterable[OomKills]) -> list[MemoryKillReport]:
        """Also from the machines that have gone since the last time."""
        before, self._watched = self._watched, set(present)
        for kills in before | self._watched:
            waiting = kills in self._watched and kills.sandbox_id in self._unsent
            if not waiting and (report := kills.take(time.monotonic())):
                self._unsent[report.sandbox_id] = report
        return list(self._unsent.values())

    def sent(self) -> None:
        self._unsent.clear()
