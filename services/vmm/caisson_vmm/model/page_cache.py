"""When a guest is asked to drop its page cache."""

# A guest that stays idle may still fill its cache slowly, or write out what was dirty.
_IDLE_PERIODS_BETWEEN_DROPS = 4


def drop_is_due(idle_seconds: float, since_drop_seconds: float, after_seconds: float) -> bool:
    """Never for a guest that is used more often than `after_seconds`, or if that is zero."""
    if not 0 < after_seconds <= idle_seconds:
        return False
    return since_drop_seconds >= min(idle_seconds, _IDLE_PERIODS_BETWEEN_DROPS * after_seconds)
