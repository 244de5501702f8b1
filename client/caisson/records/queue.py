"""What `client.queue` returns."""

from dataclasses import dataclass
from datetime import datetime

from caisson.records import Shape


@dataclass(frozen=True, kw_only=True)
class WaitingCall:
    verb: str
    """Such as "create", "fork", "resume" or "rollback"."""
    scope: str
    sandbox_id: str
    """The sandbox that it forks or restores."""
    count: int
    shape: Shape
    waits_for: str
    """Either "room" or "quota"."""
    ahead: int
    """How many calls are before it in its line."""
    join_time: datetime
