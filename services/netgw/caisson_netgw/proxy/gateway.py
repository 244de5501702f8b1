"""The data plane of one worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from prometheus_client import Metric

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.tasks import Tasks
from caisson_lib.cluster.lease import LeaseFile
from caisson_lib.model.scopes import within
from caisson_lib.observability.metrics import gauge, reporting
from caisson_lib.policy import parse_host
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_netgw.guest_trust.guest_files import trust_for
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.proxy.sandbox_server import SandboxServer
from caisson_netgw.sandbox.name_cache import NameCache
from caisson_netgw.sandbox.state import SandboxDeps, SandboxState
from caisson_netgw.upstream.dialer import Dialer
from caisson_netgw.vault_client import VaultClient
from caisson_netgw.vault_client.audit import AuditQueue
from caisson_netgw.vault_client.audit_sender import AuditSender
from caisson_netgw.vault_client.certificates import Certificates
from caisson_netgw.vault_client.policy_watch import watch_policy_changes
from caisson_netgw.vault_client.spool import Spool
from caisson_proto.netgw.v1.network_pb2 import GetTrustResponse
from caisson_proto.vault.v1.gateway_pb2 import GetAuthorityRequest, WatchRightsResponse
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub

_RENEWAL_CHECK_SECONDS = 60
_LEASE_CHECK_SECONDS = 0.25
_LAST_FLUSH_SECONDS = 2


class Gateway:
    def __init__(self, deps: SandboxDeps) -> None:
        self._deps = deps
        self._sandboxes: dict[SandboxState, SandboxServer] = {}
        self._cut_off = False

    def open_server(self, sandbox_id: str, listeners: Listeners) -> SandboxServer:
        sandbox = SandboxState(sandbox_id, self._deps)
        server = SandboxServer(sandbox, listeners, lambda: self._sandboxes.pop(sandbox, None))
        self._sandboxes[sandbox] = server
        if self._cut_off:
            server.set_cut_off(True)
        return server

    async def check_lease(self, lease: LeaseFile) -> None:
        if self._cut_off == lease.holds():
            self._cut_off = not self._cut_off
            for server in self._sandboxes.values():
                server.set_cut_off(self._cut_off)

    def policies_changed(self, change: WatchRightsResponse) -> None:
        named = set(change.sandbox_ids)
        for sandbox in self._sandboxes:
            scope = sandbox.watcher.grant.scope
            if sandbox.id in named or any(within(scope, s) for s in change.scopes):
                sandbox.watcher.refresh()

    async def metrics(self) -> list[Metric]:
        connections = sum(sandbox.share.connections for sandbox in self._sandboxes)
        unsent = self._deps.audit_queue.backlog
        return [
            gauge("gateway_sandboxes", "Networks that the gateway serves.", len(self._sandboxes)),
            gauge("gateway_connections", "Connections that guests have open.", connections),
            gauge(
                "gateway_audit_backlog", "Audit records that wait to be sent to the vault.", unsent
            ),
        ]

    async def resolve(self, name: str, *, for_proxy: bool) -> list[str]:
        dialer, host = self._deps.dialer, parse_host(name)
        try:
            found = await (dialer.vet_name(host) if for_proxy else dialer.vetted(host))
            return [str(each) for each in found if each is not None]
        except Refusal as refusal:
            message = f"{name} cannot be reached. {refusal.message}"
            raise CaissonError(Reason.POLICY_REFUSED, message) from None

    async def trust(self) -> GetTrustResponse:
        authority = await self._deps.vault.stub.GetAuthority(GetAuthorityRequest())
        return GetTrustResponse(trust=await asyncio.to_thread(trust_for, authority.root_pem))


@asynccontextmanager
async def open_gateway(settings: Settings) -> AsyncIterator[Gateway]:
    """Does not wait for the vault."""
    dialer = Dialer(settings.netgw)
    state = settings.home.state("netgw")
    with closing(NameCache(state)) as names, closing(Spool(state / "audit")) as spool:
        async with (
            Transport(settings, "netgw").dial("vault") as channel,
            dial(settings.home.socket("vmm"), "vmm") as vmm,
            Tasks() as tasks,
        ):
            vault = VaultClient(GatewayServiceStub(channel), settings.worker_id, tasks)
            audit_queue = AuditQueue(AuditSender(vault), spool, vault.worker_id)
            certificates = Certificates(vault)
            gateway = Gateway(
                SandboxDeps(
                    settings.netgw, tasks, vault, vmm, audit_queue, certificates, dialer, names
                )
            )
            if settings.cluster.enabled:  # One host has no lease: no other could take its VMs.
                lease = LeaseFile(settings.home)
                tasks.every(_LEASE_CHECK_SECONDS, partial(gateway.check_lease, lease))
            tasks.every(0, audit_queue.run)
            tasks.every(1, spool.sync)
            tasks.every(1, lambda: watch_policy_changes(vault, gateway.policies_changed))
            tasks.every(_RENEWAL_CHECK_SECONDS, certificates.renew)
            with reporting(gateway.metrics):
                yield gateway
            await audit_queue.flush(_LAST_FLUSH_SECONDS)
