"""How many calls a sandbox has under way. Further ones wait their turn, before they are sent."""

import asyncio

from google.protobuf.descriptor import MethodDescriptor

from caisson_lib.base.errors import CaissonError, Reason

MAX_WAIT_SECONDS = 60
MAX_WAITING = 4096

_CALLS, _TUNNELS, _OWN = "calls under way", "connections to its ports", "signals under way"
_READERS, _INPUTS = "readers attached to its processes", "writes to its processes under way"
# Each kind has slots of its own. So traffic to a port never locks out commands, a command that
# has started can always be read, fed and killed, and a busy sandbox still answers the vmm.
LIMITS = {_CALLS: 256, _TUNNELS: 128, _READERS: 256, _INPUTS: 256, _OWN: 64}
_BY_METHOD = {"AttachProcess": _READERS, "SendInput": _INPUTS, "SignalProcess": _OWN}


def kind_of(method: MethodDescriptor) -> str:
    if method.containing_service.name == "AgentService":
        return _OWN
    if method.client_streaming and method.server_streaming:
        return _TUNNELS
    return _BY_METHOD.get(method.name, _CALLS)


class CallSlots:
    """For calls of one kind, given out in the order of asking."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._free = asyncio.Semaphore(LIMITS[kind])
        self._waiting = 0

    async def acquire(self) -> None:
        if not self._free.locked():
            await self._free.acquire()
            return
        if self._waiting >= MAX_WAITING:
            raise self._refusal()
        self._waiting += 1
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                await self._free.acquire()
        except TimeoutError:
            raise self._refusal() from None
        finally:
            self._waiting -= 1

    def release(self) -> None:
        self._free.release()

    def _refusal(self) -> CaissonError:
        return CaissonError(
            Reason.LIMIT_EXCEEDED,
            f"The sandbox has {LIMITS[self._kind]} {self._kind}, so this one was not begun. "
            "Wait for some to end, or close them.",
        )
