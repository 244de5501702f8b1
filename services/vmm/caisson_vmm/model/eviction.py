"""Which base gives way when a worker has too many."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def within(limit: int, uses: Sequence[tuple[str, K]]) -> list[tuple[str, K]]:
    """Forgets uses, each a tenant and a base, until they name at most `limit` bases.

    They come least recent first. The tenant with the most bases gives up its oldest, so one can
    push another down only to an equal share. A base stays while any tenant's use of it does.
    """
    kept = list(uses)
    while len({base for _, base in kept}) > limit:
        counts = Counter(tenant for tenant, _ in kept)
        kept.remove(max(kept, key=lambda use: counts[use[0]]))
    return kept
