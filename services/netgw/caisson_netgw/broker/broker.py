"""Puts the broker together, and acts on all of its proxies."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

from prometheus_client import Metric

from caisson_lib.base.tasks import Tasks
from caisson_lib.cluster.lease import LeaseFile
from caisson_lib.model.scopes import within
from caisson_lib.observability.metrics import LOOP_LAG, gauge, reporting
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_netgw.broker.audit_queue import AuditQueue, SandboxRecords
from caisson_netgw.broker.audit_sender import AuditSender
from caisson_netgw.broker.fork_client import ForkClient
from caisson_netgw.broker.issuer import Issuer
from caisson_netgw.broker.name_cache import NameCache
from caisson_netgw.broker.outside import Outside
from caisson_netgw.broker.policy_changes import watch_policy_changes
from caisson_netgw.broker.proxies import RESOLVER, Proxies
from caisson_netgw.broker.proxy_process import ProxyProcess
from caisson_netgw.broker.served_network import ServedNetwork
from caisson_netgw.broker.servicer import BrokerDeps, handlers_for
from caisson_netgw.broker.spool import Spool
from caisson_netgw.guest_trust.guest_files import trust_for
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.vault_client import VaultClient
from caisson_proto.netgw.v1 import proxy_pb2
from caisson_proto.netgw.v1.network_pb2 import GetTrustResponse
from caisson_proto.vault.v1.gateway_pb2 import GetAuthorityRequest, WatchRightsResponse
from caisson_proto.vault.v1.gateway_pb2_grpc import GatewayServiceStub

_RENEWAL_CHECK_SECONDS = 60
_LEASE_CHECK_SECONDS = 0.25
_LAST_FLUSH_SECONDS = 2
_ACTIVITY_SECONDS = 0.5


class Broker:
    def __init__(self, proxies: Proxies, vault: VaultClient, audit_queue: AuditQueue) -> None:
        self._proxies = proxies
        self._vault = vault
        self._audit_queue = audit_queue
        self._networks: set[ServedNetwork] = set()

    def open_server(self, sandbox_id: str, listeners: Listeners) -> ServedNetwork:
        records = SandboxRecords(self._audit_queue, sandbox_id)
        network = ServedNetwork(records, listeners, self._proxies, self._networks.discard)
        self._networks.add(network)
        return network

    async def check_lease(self, lease: LeaseFile) -> None:
        """While the worker's lease has lapsed, its sandboxes may be running elsewhere."""
        self._proxies.set_lease(lease.read())

    def policies_changed(self, change: WatchRightsResponse) -> None:
        named = set(change.sandbox_ids)
        for proxy in self._proxies.running():
            if affected := [
                sandbox_id
                for sandbox_id, sandbox in proxy.sandboxes.items()
                if sandbox_id in named
                or any(within(sandbox.records.scope, scope) for scope in change.scopes)
            ]:
                request = proxy_pb2.RefreshRequest(sandbox_ids=affected)
                proxy.process.order(proxy.process.stub.Refresh(request))

    async def read_activity(self) -> int:
        """Brings each network's idle time up to date, and counts the guests' connections."""
        asked = {p: _ask_activity(p.process) for p in self._proxies.running() if p.sandboxes}
        if asked:
            await asyncio.wait(asked.values(), timeout=_ACTIVITY_SECONDS)
        answers = {
            p: answer for p, call in asked.items() if call.done() and (answer := call.result())
        }
        for network in self._networks:
            if network.proxy in asked:
                # A proxy that is too busy to answer is not idle.
                answer = answers.get(network.proxy)
                network.report_idle(answer.idle_seconds.get(network.id, 0) if answer else 0)
        return sum(answer.connections for answer in answers.values())

    async def metrics(self) -> list[Metric]:
        connections, unsent = await self.read_activity(), self._audit_queue.backlog
        return [
            gauge("gateway_sandboxes", "Networks that the gateway serves.", len(self._networks)),
            gauge("gateway_proxies", "Proxy processes.", len(self._proxies.running())),
            gauge("gateway_connections", "Connections that guests have open.", connections),
            gauge(
                "gateway_audit_backlog", "Audit records that wait to be sent to the vault.", unsent
            ),
        ]

    async def resolve(self, name: str, *, for_proxy: bool) -> list[str]:
        process = self._proxies.for_tenant(RESOLVER).process
        # A lookup may rightly be slow or fail, so only another call can show that the proxy hangs.
        process.order(process.stub.GetActivity(proxy_pb2.GetActivityRequest()))
        request = proxy_pb2.ResolveRequest(host=name, for_proxy=for_proxy)
        return list((await process.stub.Resolve(request)).addresses)

    async def trust(self) -> GetTrustResponse:
        authority = await self._vault.stub.GetAuthority(GetAuthorityRequest())
        return GetTrustResponse(trust=await asyncio.to_thread(trust_for, authority.root_pem))


def _ask_activity(process: ProxyProcess) -> asyncio.Future[proxy_pb2.GetActivityResponse | None]:
    """A proxy has no metrics of its own. How long this takes shows how late its loop runs."""
    start, call = time.monotonic(), process.stub.GetActivity(proxy_pb2.GetActivityRequest())
    answer = process.order(call)
    answer.add_done_callback(lambda _: LOOP_LAG.observe(time.monotonic() - start))
    return answer


@asynccontextmanager
async def open_broker(settings: Settings) -> AsyncIterator[Broker]:
    """Does not wait for the vault."""
    state, forks = settings.home.state("netgw"), ForkClient(settings)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(forks.close)
        try:
            await forks.start()
        except OSError:
            raise SystemExit("netgw cannot start proxies. The line above says why.") from None
        names = stack.enter_context(closing(NameCache(state)))
        spool = stack.enter_context(closing(Spool(state / "audit")))
        channels = {
            "vault": await stack.enter_async_context(Transport(settings, "netgw").dial("vault")),
            "vmm": await stack.enter_async_context(dial(settings.home.socket("vmm"), "vmm")),
        }
        tasks = await stack.enter_async_context(Tasks())
        vault = VaultClient(GatewayServiceStub(channels["vault"]), settings.worker_id, tasks)
        audit_queue, issuer = AuditQueue(AuditSender(vault), spool, vault.worker_id), Issuer(vault)
        deps = BrokerDeps(settings.worker_id, channels, issuer, names, Outside(settings.netgw))
        most = settings.netgw.max_proxies_per_tenant or len(os.sched_getaffinity(0))
        proxies = Proxies(forks, partial(handlers_for, deps), most, tasks)
        stack.push_async_callback(proxies.close)
        broker = Broker(proxies, vault, audit_queue)
        if settings.cluster.enabled:  # One host has no lease: no other could take its VMs.
            lease = LeaseFile(settings.home)
            await broker.check_lease(lease)
            tasks.every(_LEASE_CHECK_SECONDS, partial(broker.check_lease, lease))
        tasks.every(0, audit_queue.run)
        tasks.every(1, spool.sync)
        tasks.every(1, lambda: watch_policy_changes(vault, broker.policies_changed))
        tasks.every(_RENEWAL_CHECK_SECONDS, issuer.renew)
        tasks.every(0, proxies.watch_spares)
        with reporting(broker.metrics):
            yield broker
        await audit_queue.flush(_LAST_FLUSH_SECONDS)
