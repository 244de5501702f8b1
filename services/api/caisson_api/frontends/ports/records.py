"""What ports need of sandboxes' records, cached so that they outlast a restart of the scheduler."""

from functools import partial
from typing import NamedTuple

from caisson_api.clients.cache import Cache, Policy
from caisson_api.routing.router import Relay
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import sandbox_pb2 as pb

TRUST_SECONDS = 1.0
_SIZE = 16384


class _Record(NamedTuple):
    scope: str
    ingress: pb.Ingress


async def live_sandbox(relay: Relay, sandbox_id: str) -> pb.Sandbox:
    sandbox: pb.Sandbox = (await relay.ask(pb.GetSandboxRequest(sandbox_id=sandbox_id))).sandbox
    if sandbox.state == pb.SANDBOX_STATE_DELETED:
        raise CaissonError(Reason.SANDBOX_NOT_FOUND, f"Sandbox {sandbox_id} has been deleted.")
    return sandbox


class Records:
    def __init__(self, relay: Relay) -> None:
        self._relay, backends = relay, relay.backends
        patience = partial(backends.patience, "scheduler")
        self._known = Cache[str, _Record](
            Policy(_SIZE, TRUST_SECONDS, backends.stale_seconds, patience, Reason.SANDBOX_NOT_FOUND)
        )
        backends.exits.push_async_callback(self._known.aclose)
        relay.observe(pb.UpdateSandboxRequest, self._after_update)
        relay.observe(pb.DeleteSandboxRequest, self._after_delete)
        relay.observe(pb.GetSandboxRequest, self._after_get)
        relay.observe(pb.ListSandboxesRequest, self._after_list)

    async def ingress(self, sandbox_id: str) -> pb.Ingress:
        """The current caller must be a visitor, as all who share the lookup are."""
        return (await self._known.get(sandbox_id, partial(self._read, sandbox_id))).ingress

    async def _read(self, sandbox_id: str) -> _Record:
        sandbox, ingress = await live_sandbox(self._relay, sandbox_id), pb.Ingress()
        # A part of a message would keep the whole in memory.
        ingress.CopyFrom(sandbox.ingress)
        return _Record(sandbox.scope, ingress)

    def _after_update(self, request: pb.UpdateSandboxRequest, _: object) -> None:
        if request.HasField("ingress"):
            self._drop_own(request.sandbox_id)

    def _after_delete(self, request: pb.DeleteSandboxRequest, _: object) -> None:
        self._drop_own(request.sandbox_id)

    def _drop_own(self, sandbox_id: str) -> None:
        """Even after a call that failed, which may have taken effect. A stranger's cannot have."""
        scope = current_caller().scope
        self._known.drop(lambda record: within(record.scope, scope), sandbox_id)

    def _after_get(self, _: object, response: pb.GetSandboxResponse | None) -> None:
        if response:
            self._compare(response.sandbox)

    def _after_list(self, _: object, response: pb.ListSandboxesResponse | None) -> None:
        for sandbox in response.sandboxes if response else ():
            self._compare(sandbox)

    def _compare(self, seen: pb.Sandbox) -> None:
        """It may have been changed through another replica."""
        deleted = seen.state == pb.SANDBOX_STATE_DELETED
        self._known.drop(lambda record: deleted or record.ingress != seen.ingress, seen.id)
