"""What a worker's caches drop: base snapshots, built images, and the results of build steps."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

# Installations of several releases can share a cache, so a newer recipe does not evict at once.
KEEP_NEWEST = 3
KEEP_SECONDS = 3600
# An upload must outlast the wait for its build, however full the cache is.
_SPARED_SECONDS = 3600


def bases_to_keep(limit: int, uses: Sequence[tuple[str, K]]) -> list[tuple[str, K]]:
    """Forgets uses, each a tenant and a base, until they name at most `limit` bases.

    They come least recent first. The tenant with the most bases gives up its oldest, so one can
    push another down only to an equal share. A base stays while any tenant's use of it does.
    """
    kept = list(uses)
    while len({base for _, base in kept}) > limit:
        counts = Counter(tenant for tenant, _ in kept)
        kept.remove(max(kept, key=lambda use: counts[use[0]]))
    return kept


def stale_recipes(last_used: Mapping[str, float], now: float) -> set[str]:
    """Which of one name's recipes to forget."""
    older = sorted(last_used, key=last_used.__getitem__, reverse=True)[KEEP_NEWEST:]
    return {key for key in older if now - last_used[key] > KEEP_SECONDS}


class CacheEntry(NamedTuple):
    id: str
    age: float
    # The size of each of its chunks, which entries share.
    chunks: Mapping[bytes, int]


def expired_entries(entries: Iterable[CacheEntry], max_age: float, max_bytes: int) -> list[str]:
    """Keeps the latest used that fit."""
    kept: set[bytes] = set()
    dropped = []
    for entry in sorted(entries, key=lambda entry: entry.age):
        added = sum(size for chunk, size in entry.chunks.items() if chunk not in kept)
        if entry.age > _SPARED_SECONDS and (entry.age > max_age or added > max_bytes):
            dropped.append(entry.id)
        else:
            kept.update(entry.chunks)
            max_bytes -= added
    return dropped
