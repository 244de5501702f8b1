"""Checks again, while a request lasts, whatever admitted it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1.error_pb2 import ErrorReason

RECHECK_SECONDS = 5.0
TIMEOUT_SECONDS = 1.0


class Check(NamedTuple):
    admit: Callable[[], Coroutine[Any, Any, object]]
    # Any other failure is an outage, which ends no request unless a refusal is known already.
    refusal: ErrorReason.ValueType
    known_refusal: Callable[[], str | None] = lambda: None

    async def run(self) -> None:
        try:
            # In a task of its own, as an admission may set the current caller.
            await asyncio.wait_for(asyncio.create_task(self.admit()), TIMEOUT_SECONDS)
        except (TimeoutError, CaissonError) as error:
            if isinstance(error, CaissonError) and error.reason == self.refusal:
                raise
            if why := self.known_refusal():
                raise CaissonError(self.refusal, why) from None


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
                await check.run()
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
