"""The store's keys, from the scheduler. They are held in memory only, and only while in use."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.settings import Settings
from caisson_proto.scheduler.v1.fleet_pb2 import GetStoreKeyRequest, MayBePlainRequest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.keys import KEY_ID_BYTES, Key

if TYPE_CHECKING:
    from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceAsyncStub

T = TypeVar("T")

IDLE_SECONDS = 60
_ANSWER_SECONDS = 15


class WorkerKeys:
    """Implements `Keys`. Make it on the event loop.

    A key to write with is asked for each time, so that a rotation binds the next save.
    """

    def __init__(self, fleet: "FleetServiceAsyncStub", settings: Settings) -> None:
        self._fleet = fleet
        self._worker_id = settings.worker_id
        self._loop = asyncio.get_running_loop()
        # By id, each with the time of its last use.
        self._held: dict[bytes, tuple[Key, float]] = {}

    def for_object(self, object_id: str) -> Key:
        return self._get(GetStoreKeyRequest(object_id=object_id))

    def for_builds(self, scope: str) -> Key:
        return self._get(GetStoreKeyRequest(build_scope=scope))

    def shared(self) -> Key:
        return self._get(GetStoreKeyRequest(shared=True))

    def by_id(self, key_id: bytes) -> Key:
        if held := self._held.get(key_id):
            return self._hold(held[0])
        if len(key_id) != KEY_ID_BYTES:
            raise CorruptError("it names no key")
        return self._get(GetStoreKeyRequest(key_id=key_id))

    def may_be_plain(self, object_id: str) -> bool:
        request = MayBePlainRequest(object_id=object_id)
        return self._call(lambda: self._fleet.MayBePlain(request, timeout=_ANSWER_SECONDS)).plain

    async def forget_idle(self) -> None:
        for key, used in self._held.copy().values():
            if time.monotonic() - used >= IDLE_SECONDS:
                self._held.pop(key.id, None)

    def _hold(self, key: Key) -> Key:
        self._held[key.id] = key, time.monotonic()
        return key

    def _get(self, request: GetStoreKeyRequest) -> Key:
        request.worker_id = self._worker_id
        answer = self._call(lambda: self._fleet.GetStoreKey(request, timeout=_ANSWER_SECONDS))
        return self._hold(Key(answer.key_id, answer.secret))

    def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        async def ask() -> T:
            return await call()

        try:
            # The time limit is for a loop that has stopped, which would never answer.
            return asyncio.run_coroutine_threadsafe(ask(), self._loop).result(_ANSWER_SECONDS + 5)
        except TimeoutError:
            cause = "The scheduler did not answer."
        except CaissonError as error:
            if error.reason == Reason.NOT_FOUND:
                raise CorruptError("its key was erased, or is another installation's") from None
            cause = error.message
        raise CaissonError(Reason.STORE_UNAVAILABLE, f"The store's key cannot be had. {cause}")
