"""What a worker's caches drop: base snapshots, built images, and the results of build steps."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

# Installations of several releases can share a cache, so a newer recipe does not evict at once.
KEEP_NEWEST = 3
KEEP_SECONDS = 3600
# An upload must outlast the wait for its build, however full the cache is.
_SPARED_SECONDS = 3600
# How many of a scope's templates that were built only once keep BuildKit's cache.
FIRST_BUILDS_KEPT = 4
# A base is rare until it has had this many uses. A tenant may have a few such. Of one that has
# more, the idle ones share a number of bytes.
RARE_USES = 10
RARE_COUNT = 8
RARE_IDLE_SECONDS = 120
RARE_BYTES = 128 << 20
_RARE_MEMORY_SECONDS = 24 * 3600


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


class _History(NamedTuple):
    tenant: str
    uses: int
    last_used: float


class RareBases(Generic[K]):
    """An evaluation starts each of many templates a few times, and a base is larger than a task.

    Uses are remembered after a base has gone, so one that is wanted again and again gets to stay.
    """

    def __init__(self) -> None:
        self._seen: dict[K, _History] = {}

    def note(self, base: K, tenant: str, now: float, uses: int = 1) -> None:
        old = self._seen.get(base, _History(tenant, 0, now))
        self._seen[base] = _History(old.tenant, old.uses + uses, now)

    def forget(self, base: K) -> None:
        self._seen.pop(base, None)

    def to_drop(self, sizes: Mapping[K, int], now: float) -> list[K]:
        """`sizes` has the bytes of each base that there is."""
        rare: dict[str, list[K]] = {}
        for base, seen in sorted(self._seen.items(), key=lambda item: -item[1].last_used):
            if base not in sizes and now - seen.last_used > _RARE_MEMORY_SECONDS:
                del self._seen[base]
            elif seen.uses < RARE_USES:
                rare.setdefault(seen.tenant, []).append(base)
        dropped = []
        for bases in (each for each in rare.values() if len(each) > RARE_COUNT):
            room = RARE_BYTES
            for base in filter(sizes.__contains__, bases):
                is_idle = now - self._seen[base].last_used > RARE_IDLE_SECONDS
                if is_idle and (room := room - sizes[base]) < 0:
                    dropped.append(base)
        return dropped


def all_but_latest(last_used: Mapping[str, float], count: int) -> list[str]:
    return sorted(last_used, key=last_used.__getitem__, reverse=True)[count:]


def stale_recipes(last_used: Mapping[str, float], now: float) -> set[str]:
    """Which of one name's recipes to forget."""
    older = all_but_latest(last_used, KEEP_NEWEST)
    return {key for key in older if now - last_used[key] > KEEP_SECONDS}


class CacheEntry(NamedTuple):
    id: str
    age: float
    # The size of each of its chunks, which entries share.
    chunks: Mapping[bytes, int]
    # An upload that a build has succeeded with.
    spent: bool = False


def expired_entries(entries: Iterable[CacheEntry], max_age: float, max_bytes: int) -> list[str]:
    """Keeps the latest used that fit."""
    kept: set[bytes] = set()
    dropped = []
    for entry in sorted(entries, key=lambda entry: entry.age):
        added = sum(size for chunk, size in entry.chunks.items() if chunk not in kept)
        unwanted = entry.spent or entry.age > max_age or added > max_bytes
        if unwanted and entry.age > _SPARED_SECONDS:
            dropped.append(entry.id)
        else:
            kept.update(entry.chunks)
            max_bytes -= added
    return dropped
