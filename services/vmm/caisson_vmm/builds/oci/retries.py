"""Which failures of a pull may pass, and how long to wait for that."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from caisson_vmm.model.errors import BuildError

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSES = 5
MAX_RETRY_AFTER_SECONDS = 60


class PullError(BuildError):
    def __init__(
        self, message: str, *, transient: bool = False, status: int = 0, wait: float = 0
    ) -> None:
        super().__init__(message)
        self.transient = transient and wait <= MAX_RETRY_AFTER_SECONDS
        self.status = status
        self.wait = wait


def is_transient(status: int) -> bool:
    """containerd's 408 and 429, and BuildKit's 5xx, but for "not implemented"."""
    return status in (408, 429) or (500 <= status < 600 and status != 501)


def parse_retry_after(header: str, now: datetime) -> float:
    """In seconds, and 0 if it is malformed."""
    if re.fullmatch(r"[0-9]+", header := header.strip()):
        return float(header)
    try:
        when = parsedate_to_datetime(header)
        return max(0, (when.replace(tzinfo=when.tzinfo or UTC) - now).total_seconds())
    except (ValueError, OverflowError):
        return 0


def next_pause(pauses: int, retry_after: float, jitter: float) -> float | None:
    """None means to give up. `pauses` counts since the last progress. `jitter` is from 0 to 1."""
    if pauses >= MAX_PAUSES:
        return None
    return max(retry_after, FIRST_PAUSE_SECONDS * 2.0**pauses * (1 + jitter / 4))
