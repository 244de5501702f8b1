"""Which of a tenant's proxies a sandbox gets."""

import math
from collections.abc import Sequence


def choose_proxy(loads: Sequence[int], most: int) -> int | None:
    """Given how many sandboxes each has: an index, or None for a new proxy.

    Each proxy costs memory, so their number grows as the square root of the sandboxes'.
    """
    wanted = min(most, math.isqrt(sum(loads)) + 1)
    if len(loads) < wanted and all(loads):
        return None
    return loads.index(min(loads))
