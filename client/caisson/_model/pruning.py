"""Which snapshots a prune deletes."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from caisson.records import Snapshot


def choose(
    newest_first: Iterable[Snapshot], now: datetime, age: float | None, keep: int, named: bool
) -> list[Snapshot]:
    """Those that are spared for their name, or are salvaged, do not count towards `keep`."""
    seen = Counter[str]()
    chosen = []
    for snapshot in newest_first:
        if snapshot.salvaged or (snapshot.name and not named):
            continue
        seen[snapshot.sandbox_id] += 1
        old = age is None or (now - snapshot.create_time).total_seconds() > age
        if old and seen[snapshot.sandbox_id] > keep:
            chosen.append(snapshot)
    return chosen
