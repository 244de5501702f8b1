"""Which worker has a sandbox. Remembered, so that commands go on while the scheduler is down."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from caisson_lib.caller import current_caller
from caisson_lib.errors import CaissonError, Reason
from caisson_lib.scopes import within
from caisson_proto.scheduler.v1.fleet_pb2 import LocateSandboxRequest, LocateSandboxResponse

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

REMEMBERED = 16384
# Locating may wake the sandbox, which reads all its memory back from the store.
_WAKE_DEADLINE = 3600.0


class Locations:
    def __init__(self, fleet: "FleetServiceAsyncStub") -> None:
        self._fleet = fleet
        self._known: OrderedDict[str, LocateSandboxResponse] = OrderedDict()

    async def address(self, sandbox_id: str) -> str:
        """The worker's address, if the caller may use the sandbox."""
        if not sandbox_id:
            raise CaissonError(Reason.INVALID_ARGUMENT, "sandbox_id: name the sandbox.")
        location = self._known.get(sandbox_id)
        if location is None or not within(location.scope, current_caller().scope):
            request = LocateSandboxRequest(sandbox_id=sandbox_id)
            location = await self._fleet.LocateSandbox(request, timeout=_WAKE_DEADLINE)
            self._known[sandbox_id] = location
        self._known.move_to_end(sandbox_id)
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return location.address

    async def checked(self, sandbox_id: str) -> str:
        """Asks the scheduler again about a known sandbox, and takes silence for no change."""
        known = self._known.pop(sandbox_id, None)
        try:
            return await self.address(sandbox_id)
        except CaissonError as error:
            if known is None or error.reason != Reason.UNAVAILABLE:
                raise
            self._known[sandbox_id] = known
            return await self.address(sandbox_id)

    def forget(self, sandbox_id: str) -> None:
        self._known.pop(sandbox_id, None)
