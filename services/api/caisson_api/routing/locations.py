"""Which worker has a sandbox. An answer stands until that worker denies it or is out of reach.

It needs no expiry, since the worker checks that it has the sandbox and a scope never changes.
"""

from contextvars import ContextVar
from functools import partial

import grpc

from caisson_api.clients import channels
from caisson_api.clients.cache import Cache, CachePolicy, Caches
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import lineage
from caisson_lib.rpc.caller import current_caller
from caisson_lib.rpc.dial import connects, is_connected
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_proto.scheduler.v1.fleet_pb2 import LocateSandboxRequest, LocateSandboxResponse
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub

# How long the current call may wait for room, if not for the scheduler's default.
WAIT_SECONDS: ContextVar[int | None] = ContextVar("wait_seconds", default=None)

_SIZE = 65536
# Locating may wake the sandbox, which reads all its memory back from the store.
_WAKE_DEADLINE = 3600.0
_UNREACHABLE_FRESH_SECONDS = 0.1


class Locations:
    def __init__(
        self, scheduler: grpc.aio.Channel, workers: WorkerChannels, caches: Caches
    ) -> None:
        self._scheduler = scheduler
        self._fleet = FleetServiceStub(scheduler)
        self._workers = workers
        # By the sandbox and the caller's scope, so that no lookup is shared with another tenant.
        self._known: Cache[tuple[str, str], LocateSandboxResponse] = caches.new(
            CachePolicy(_SIZE),
            lambda key, found: [(key[0], scope) for scope in lineage(found.scope)],
        )

    async def worker_of(self, sandbox_id: str) -> grpc.aio.Channel:
        """Raises unless the caller may use the sandbox."""
        if not sandbox_id:
            raise CaissonError(Reason.INVALID_ARGUMENT, "sandbox_id: name the sandbox.")
        key, locate = (sandbox_id, current_caller().scope), partial(self._locate, sandbox_id)
        found = await self._known.get(key, locate)
        worker = self._workers.to(found.address)
        # A worker that is out of reach cannot say that its sandboxes have gone elsewhere.
        if not await connects(worker, channels.CONNECT_SECONDS) and is_connected(self._scheduler):
            found = await self._known.get(key, locate, fresh_seconds=_UNREACHABLE_FRESH_SECONDS)
            worker = self._workers.to(found.address)
        return worker

    def forget(self, sandbox_id: str) -> None:
        key = sandbox_id, current_caller().scope
        # Of the calls that a worker refuses together, only the first need start a new lookup.
        if denied := self._known.peek(key):
            self._known.drop(lambda found: found == denied, key)

    async def _locate(self, sandbox_id: str) -> LocateSandboxResponse:
        request = LocateSandboxRequest(sandbox_id=sandbox_id, wait_seconds=WAIT_SECONDS.get())
        return await self._fleet.LocateSandbox(request, timeout=_WAKE_DEADLINE)
