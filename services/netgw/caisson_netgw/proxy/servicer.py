"""ProxyService: the sandboxes of one proxy process."""

import asyncio
import socket

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.lease import uptime
from caisson_lib.policy import parse_host
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.proxy.sandbox_server import SandboxServer
from caisson_netgw.sandbox.state import SandboxDeps, SandboxState
from caisson_proto.netgw.v1 import proxy_pb2 as pb


class ProxyServicer:
    """What is not a coroutine takes effect in the order of the calls."""

    def __init__(self, deps: SandboxDeps) -> None:
        self._deps = deps
        self._servers: dict[str, SandboxServer] = {}
        self._halted = False
        self._lease_timer: asyncio.TimerHandle | None = None

    def Attach(self, request: pb.AttachRequest) -> pb.AttachResponse:
        listeners = Listeners(*(socket.socket(fileno=each) for each in request.descriptors))
        for listener in listeners:
            listener.setblocking(False)
        sandbox = SandboxState(request.sandbox_id, self._deps, request.idle_seconds)
        server = self._servers[sandbox.id] = SandboxServer(sandbox, listeners)
        sandbox.watcher.bind(request.grant)
        server.set_halted(self._halted)
        return pb.AttachResponse()

    def Rebind(self, request: pb.RebindRequest) -> pb.RebindResponse:
        self._servers[request.sandbox_id].sandbox.watcher.bind(request.grant)
        return pb.RebindResponse()

    async def Detach(self, request: pb.DetachRequest) -> pb.DetachResponse:
        await self._servers.pop(request.sandbox_id).close()
        return pb.DetachResponse()

    def Refresh(self, request: pb.RefreshRequest) -> pb.RefreshResponse:
        for sandbox_id in request.sandbox_ids:
            if server := self._servers.get(sandbox_id):
                server.sandbox.watcher.refresh()
        return pb.RefreshResponse()

    def SetLease(self, request: pb.SetLeaseRequest) -> pb.SetLeaseResponse:
        self._obey_lease(request.until)
        return pb.SetLeaseResponse()

    def _obey_lease(self, until: float) -> None:
        if self._lease_timer:
            self._lease_timer.cancel()
        if (left := until - uptime()) > 0:
            # The loop's clock stands still while the host sleeps.
            loop = asyncio.get_running_loop()
            self._lease_timer = loop.call_later(min(left, 1), self._obey_lease, until)
        if self._halted != (left <= 0):
            self._halted = left <= 0
            for server in self._servers.values():
                server.set_halted(self._halted)

    def GetActivity(self, request: pb.GetActivityRequest) -> pb.GetActivityResponse:
        sandboxes = [server.sandbox for server in self._servers.values()]
        return pb.GetActivityResponse(
            idle_seconds={sandbox.id: sandbox.activity.idle_seconds for sandbox in sandboxes},
            connections=sum(sandbox.share.connections for sandbox in sandboxes),
        )

    async def Resolve(self, request: pb.ResolveRequest) -> pb.ResolveResponse:
        dialer, host = self._deps.dialer, parse_host(request.host)
        try:
            found = await (dialer.vet_name(host) if request.for_proxy else dialer.vetted(host))
        except Refusal as refusal:
            message = f"{request.host} cannot be reached. {refusal.message}"
            raise CaissonError(Reason.POLICY_REFUSED, message) from None
        return pb.ResolveResponse(addresses=[str(each) for each in found if each is not None])
