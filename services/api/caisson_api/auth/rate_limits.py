"""Holds callers to their scopes' API rates, which the vault counts for all replicas together."""

import asyncio
import logging
import time
from collections.abc import Callable

from caisson_api.clients.channels import AuthenticationStub
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.vault.v1.authentication_pb2 import SpendCallsRequest, SpendCallsResponse

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 5.0
# Keeps a flood of refused calls away from the vault.
_REFUSAL_PAUSE_SECONDS = 0.1

# Ends with the vault's refusal, or with None.
_Verdict = asyncio.Future[SpendCallsResponse | None]


class RateLimits:
    """One request is under way for each scope. Calls that arrive meanwhile share the next."""

    def __init__(self, vault: AuthenticationStub, timeout: Callable[[], float]) -> None:
        self._vault = vault
        self._timeout = timeout
        self._waiting: dict[str, list[_Verdict]] = {}
        self._senders: dict[str, asyncio.Task[None]] = {}
        self._uncounted_until = 0.0

    async def spend(self, caller: Caller) -> None:
        if not caller.has_api_rate or time.monotonic() < self._uncounted_until:
            return
        verdict = _Verdict()
        self._waiting.setdefault(caller.scope, []).append(verdict)
        if caller.scope not in self._senders:
            self._senders[caller.scope] = asyncio.create_task(self._send_batches(caller.scope))
        if refusal := await verdict:
            raise CaissonError(
                Reason.RATE_LIMITED,
                f"Calls have passed the API {refusal.rule}. Wait {refusal.retry_after_seconds} s, "
                "or have the rate raised.",
                refusal.retry_after_seconds,
            )

    async def _send_batches(self, scope: str) -> None:
        try:
            while batch := self._waiting.pop(scope, []):
                answer = await self._spend(scope, len(batch))
                for place, verdict in enumerate(batch):
                    if not verdict.done():
                        verdict.set_result(None if place < answer.granted else answer)
                if answer.granted < len(batch):
                    await asyncio.sleep(_REFUSAL_PAUSE_SECONDS)
        finally:
            del self._senders[scope]

    async def _spend(self, scope: str, count: int) -> SpendCallsResponse:
        """An outage of the vault must not stop running sandboxes, so it refuses nothing."""
        try:
            async with asyncio.timeout(self._timeout()):
                return await self._vault.SpendCalls(SpendCallsRequest(scope=scope, count=count))
        except Exception as error:
            log.warning("API rates are not being counted", extra={"error": repr(error)})
            self._uncounted_until = time.monotonic() + _OUTAGE_SECONDS
            return SpendCallsResponse(granted=count)
