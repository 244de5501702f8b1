"""Whether a sandbox's ports are public, cached so that they outlast a restart of the scheduler."""

from functools import partial
from typing import NamedTuple

import grpc

from caisson_api.clients.cache import Cache, Caches
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.sandbox_pb2_grpc import SandboxServiceStub

FRESH_SECONDS = 1.0
_SIZE = 16384


class _Record(NamedTuple):
    scope: str
    ingress: pb.Ingress


class IngressCache:
    """The router tells it of the calls that may show or change a sandbox's ingress."""

    def __init__(self, scheduler: grpc.aio.Channel, caches: Caches) -> None:
        self._sandboxes = SandboxServiceStub(scheduler)
        self._known: Cache[str, _Record] = caches.new(
            caches.expiring(_SIZE, FRESH_SECONDS, Reason.SANDBOX_NOT_FOUND)
        )

    async def live_sandbox(self, sandbox_id: str) -> pb.Sandbox:
        """Always asks the scheduler."""
        found = await self._sandboxes.GetSandbox(pb.GetSandboxRequest(sandbox_id=sandbox_id))
        self._compare(found.sandbox)
        if found.sandbox.state == pb.SANDBOX_STATE_DELETED:
            raise CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} has been deleted.")
        return found.sandbox

    async def ingress(self, sandbox_id: str) -> pb.Ingress:
        """The current caller must be anonymous, as all who share the lookup are."""
        return (await self._known.get(sandbox_id, partial(self._read, sandbox_id))).ingress

    async def _read(self, sandbox_id: str) -> _Record:
        sandbox, ingress = await self.live_sandbox(sandbox_id), pb.Ingress()
        # A part of a message would keep the whole in memory.
        ingress.CopyFrom(sandbox.ingress)
        return _Record(sandbox.scope, ingress)

    def after_update(self, request: pb.UpdateSandboxRequest, _: object) -> None:
        if request.HasField("ingress"):
            self.invalidate(request, None)

    def invalidate(
        self, request: pb.UpdateSandboxRequest | pb.DeleteSandboxRequest, _: object
    ) -> None:
        """Even after a call that failed, which may have taken effect. Another tenant's cannot."""
        scope = current_caller().scope
        self._known.drop(lambda record: within(record.scope, scope), request.sandbox_id)

    def after_get(self, _: object, response: pb.GetSandboxResponse | None) -> None:
        if response:
            self._compare(response.sandbox)

    def after_list(self, _: object, response: pb.ListSandboxesResponse | None) -> None:
        for sandbox in response.sandboxes if response else ():
            self._compare(sandbox)

    def _compare(self, seen: pb.Sandbox) -> None:
        """It may have been changed through another replica."""
        deleted = seen.state == pb.SANDBOX_STATE_DELETED
        self._known.drop(lambda record: deleted or record.ingress != seen.ingress, seen.id)
