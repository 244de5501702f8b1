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
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_netgw.guest_trust.guest_files import trust_for
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.proxy.sandbox_server import SandboxGate
from caisson_netgw.sandbox.name_cache import NameStore
from caisson_netgw.sandbox.state import Sandbox, Worker
from caisson_netgw.upstream.dialer import Dialer
from caisson_netgw.vault_client.audit import AuditLog
from caisson_netgw.vault_client.audit_sender import Courier
from caisson_netgw.vault_client.certificates import Certificates
from caisson_netgw.vault_client.policy_watch import watch_rights
from caisson_netgw.vault_client.spool import Spool
from caisson_proto.netgw.v1.network_pb2 import GetTrustResponse
from caisson_proto.vault.v1.gateway_pb2 import GetAuthorityRequest, WatchRightsResponse
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub

_RENEWAL_CHECK_SECONDS = 60
_LEASE_CHECK_SECONDS = 0.25
_LAST_FLUSH_SECONDS = 2


class Gateway:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sandboxes: dict[Sandbox, SandboxGate] = {}
        self._cut_off = False

    def open_gate(self, sandbox_id: str, listeners: Listeners) -> SandboxGate:
        sandbox = Sandbox(sandbox_id, self._worker)
        gate = SandboxGate(sandbox, listeners, lambda: self._sandboxes.pop(sandbox, None))
        self._sandboxes[sandbox] = gate
        if self._cut_off:
            gate.set_cut_off(True)
        return gate

    async def obey(self, lease: LeaseFile) -> None:
        if self._cut_off == lease.holds():
            self._cut_off = not self._cut_off
            for gate in self._sandboxes.values():
                gate.set_cut_off(self._cut_off)

    def rights_changed(self, change: WatchRightsResponse) -> None:
        named = set(change.sandbox_ids)
        for sandbox in self._sandboxes:
            if sandbox.id in named or any(within(sandbox.grant.scope, s) for s in change.scopes):
                sandbox.refresh()

    async def census(self) -> list[Metric]:
        connections = sum(sandbox.share.connections for sandbox in self._sandboxes)
        return [
            gauge("gateway_sandboxes", "Networks that the gateway serves.", len(self._sandboxes)),
            gauge("gateway_connections", "Connections that guests have open.", connections),
            gauge(
                "gateway_audit_backlog",
                "Audit records that wait to be sent to the vault.",
                self._worker.audit_log.backlog,
            ),
        ]

    async def resolve(self, name: str, *, for_proxy: bool) -> list[str]:
        dialer, host = self._worker.dialer, parse_host(name)
        try:
            found = await (dialer.vet_name(host) if for_proxy else dialer.vetted(host))
            return [str(each) for each in found if each is not None]
        except Refusal as refusal:
            message = f"{name} cannot be reached. {refusal.message}"
            raise CaissonError(Reason.POLICY_REFUSED, message) from None

    async def trust(self) -> GetTrustResponse:
        authority = await self._worker.vault.GetAuthority(GetAuthorityRequest())
        return await asyncio.to_thread(trust_for, authority.root_pem)


@asynccontextmanager
async def open_gateway(settings: Settings) -> AsyncIterator[Gateway]:
    """Does not wait for the vault."""
    worker_id = settings.worker_id
    dialer = Dialer(settings.netgw)
    state = settings.home.state("netgw")
    with closing(NameStore(state)) as names, closing(Spool(state / "audit")) as spool:
        async with Transport(settings, "netgw").dial("vault") as channel, Tasks() as tasks:
            vault = GatewayServiceStub(channel)
            audit_log = AuditLog(Courier(vault, tasks), spool, worker_id)
            certificates = Certificates(vault, worker_id)
            gateway = Gateway(
                Worker(
                    worker_id, settings.netgw, tasks, vault, audit_log, certificates, dialer, names
                )
            )
            if settings.cluster.enabled:
                tasks.every(_LEASE_CHECK_SECONDS, partial(gateway.obey, LeaseFile(settings.home)))
            tasks.every(0, audit_log.run)
            tasks.every(1, spool.sync)
            tasks.every(1, lambda: watch_rights(vault, worker_id, gateway.rights_changed))
            tasks.every(_RENEWAL_CHECK_SECONDS, certificates.renew)
            with reporting(gateway.census):
                yield gateway
            await audit_log.flush(_LAST_FLUSH_SECONDS)
