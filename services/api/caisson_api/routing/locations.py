"""Which worker has a sandbox. An answer stands until that worker denies it or is out of reach.

It needs no expiry, since the worker checks that it has the sandbox and a scope never changes.
"""

import math
from functools import partial

from caisson_api.clients.backends import Backends
from caisson_api.clients.cache import Cache, Policy
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import lineage
from caisson_lib.rpc.caller import current_caller
from caisson_proto.scheduler.v1.fleet_pb2 import LocateSandboxRequest, LocateSandboxResponse

_SIZE = 65536
# Locating may wake the sandbox, which reads all its memory back from the store.
_WAKE_DEADLINE = 3600.0
_CHECKED_SECONDS = 0.1


class Locations:
    def __init__(self, backends: Backends) -> None:
        self._fleet = backends.fleet
        # By the sandbox and the caller's scope, so that no lookup is shared with a stranger.
        self._known = Cache[tuple[str, str], LocateSandboxResponse](
            Policy(_SIZE), lambda key, found: [(key[0], scope) for scope in lineage(found.scope)]
        )
        backends.exits.push_async_callback(self._known.aclose)

    async def address(self, sandbox_id: str, fresh_seconds: float = math.inf) -> str:
        """The worker's address, if the caller may use the sandbox."""
        if not sandbox_id:
            raise CaissonError(Reason.INVALID_ARGUMENT, "sandbox_id: name the sandbox.")
        key, locate = (sandbox_id, current_caller().scope), partial(self._locate, sandbox_id)
        return (await self._known.get(key, locate, fresh_seconds=fresh_seconds)).address

    async def checked(self, sandbox_id: str) -> str:
        """Asks the scheduler again, and takes an outage for no change."""
        return await self.address(sandbox_id, _CHECKED_SECONDS)

    def forget(self, sandbox_id: str) -> None:
        key = sandbox_id, current_caller().scope
        # Of the calls that a worker refuses together, only the first need start a new lookup.
        if denied := self._known.peek(key):
            self._known.drop(lambda found: found == denied, key)

    async def _locate(self, sandbox_id: str) -> LocateSandboxResponse:
        request = LocateSandboxRequest(sandbox_id=sandbox_id)
        return await self._fleet.LocateSandbox(request, timeout=_WAKE_DEADLINE)
