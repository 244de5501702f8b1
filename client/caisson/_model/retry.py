"""Decides whether, and when, a failed call is sent again. No I/O."""

import random

from caisson.errors import CaissonError, NotResidentError, RateLimitedError, UnavailableError

# A server that has never answered is more likely absent than restarting.
_FIRST_CONTACT_SECONDS = 2.0


class NotSentError(UnavailableError):
    """No connection could be made, so the server saw nothing of the call."""


class CutShortError(UnavailableError):
    """A stream broke after some of it had been passed on."""


class Retry:
    def __init__(self, retry_for: float, *, repeatable: bool) -> None:
        self._retry_for = retry_for
        self._repeatable = repeatable
        self._failing_since: float | None = None
        self.may_have_run = False

    def progressed(self) -> None:
        self._failing_since = None

    def delay(self, error: CaissonError, now: float, *, contacted: bool) -> float | None:
        """Seconds to wait before the next attempt, or None if there must be none."""
        if not isinstance(error, UnavailableError | RateLimitedError):
            return None
        if not isinstance(error, NotSentError | NotResidentError | RateLimitedError):
            self.may_have_run = True
            if not self._repeatable:
                return None
        if self._failing_since is None:
            self._failing_since = now
        waited = now - self._failing_since
        if isinstance(error, RateLimitedError):
            pause = max(error.retry_after, 1)
            return pause + random.random() / 2 if waited + pause <= self._retry_for else None
        if waited >= (
            self._retry_for if contacted else min(self._retry_for, _FIRST_CONTACT_SECONDS)
        ):
            return None
        return min(0.02 + waited / 2, 2.0) * random.uniform(0.5, 1)
