"""Turns a request's credential into the current caller, for as long as the credential lasts."""

import logging
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from caisson_api.auth.api_keys import ApiKeys, presented_key
from caisson_api.auth.rate_limits import RateLimits
from caisson_api.auth.recheck import Check, Recheck
from caisson_api.model.permissions import RATE_EXEMPT_FROM, accepts_stale_key, require_role
from caisson_api.model.rpcs import Rpc
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability.instrument import outcome_of
from caisson_lib.rpc.caller import CALLER
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_USE

log = logging.getLogger(__name__)


class Authenticator:
    def __init__(self, keys: ApiKeys, rates: RateLimits) -> None:
        self._keys = keys
        self._rates = rates

    async def admit(self, rpc: Rpc, headers: Mapping[str, str]) -> Caller:
        """For a native call, whose role is known before its body is read."""
        try:
            exempt_from = RATE_EXEMPT_FROM.get(rpc.method.name)
            caller = await self.admit_key(headers, exempt_from, accepts_stale_key(rpc))
            require_role(caller, rpc)
        except CaissonError as error:
            log.info("refused", extra={"method": rpc.method.name, "outcome": outcome_of(error)})
            raise
        return caller

    async def admit_key(
        self, headers: Mapping[str, str], exempt_from: int | None = None, allow_stale: bool = False
    ) -> Caller:
        """The router checks the key's role at each call."""
        key = presented_key(headers)
        caller = await self._keys.by_key(key, allow_stale)
        self._begin(caller, partial(self._keys.by_key, key))
        if exempt_from is None or caller.role < exempt_from:
            await self._rates.spend(caller)
        return caller

    async def admit_token(self, key_id: str, sandbox_id: str = "", counted: bool = True) -> None:
        """For the bearer of a genuine token. One of a sandbox may work in that sandbox alone."""
        owner = await self._keys.by_id(key_id)
        caller = Caller(key_id=key_id, scope=owner.scope, role=ROLE_USE, sandbox_id=sandbox_id)
        self._begin(caller, partial(self._keys.by_id, key_id))
        if counted:
            await self._rates.spend(owner)

    def admit_anonymous(self, sandbox_id: str) -> None:
        """For a request to a port, which needs no credential if the port is public."""
        CALLER.set(Caller(key_id="visitor", role=ROLE_USE, sandbox_id=sandbox_id))
        Recheck.begin()

    def _begin(self, caller: Caller, again: Callable[[], Coroutine[Any, Any, Caller]]) -> None:
        CALLER.set(caller)
        why_ended = partial(self._keys.why_ended, caller.key_id)
        Recheck.begin(Check(again, Reason.UNAUTHENTICATED, why_ended))
