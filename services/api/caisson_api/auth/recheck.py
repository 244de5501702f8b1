"""Checks again, while a request lasts, whatever admitted it."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from caisson_lib.base.errors import CaissonError

RECHECK_SECONDS = 5.0
# Raises once the right that it stands for has ended. An outage does not end it.
Check = Callable[[], Awaitable[None]]


class Recheck:
    """One for each request, however many calls and messages that becomes."""

    def __init__(self, *checks: Check) -> None:
        self.checks = list(checks)
        self._checked = time.monotonic()
        self._checking = False
        self._refusal: CaissonError | None = None

    @classmethod
    def begin(cls, *checks: Check) -> None:
        _CURRENT.set(cls(*checks))

    async def __call__(self) -> None:
        if self._refusal:
            raise CaissonError(self._refusal.reason, self._refusal.message)
        # A check may make calls of its own.
        if self._checking or time.monotonic() - self._checked <= RECHECK_SECONDS:
            return
        self._checking = True
        try:
            for check in self.checks:
                await check()
            self._checked = time.monotonic()
        except CaissonError as refusal:
            self._refusal = refusal
            raise
        finally:
            self._checking = False

    async def before_each(self, messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for message in messages:
            await self()
            yield message


_CURRENT: ContextVar[Recheck] = ContextVar("recheck")


def current_recheck() -> Recheck:
    return _CURRENT.get(None) or Recheck()
