"""Sees to it that a proxy of the right tenant serves one sandbox's listeners.

A sandbox that may reach nothing has no proxy until it sends something. Nor has one whose proxy has
died. The broker keeps the listeners open meanwhile, so the kernel's queues hold what arrives.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable

from caisson_lib.model.scopes import tenant_of
from caisson_lib.policy import Egress
from caisson_lib.policy.rules import allowed_rules
from caisson_netgw.broker.audit_queue import SandboxRecords
from caisson_netgw.broker.proxies import Proxies, Proxy
from caisson_netgw.namespaces.listeners import Listeners
from caisson_proto.netgw.v1.proxy_pb2 import AttachRequest, DetachRequest, RebindRequest
from caisson_proto.vault.v1.grant_pb2 import Grant

# So that a guest that crashes its proxy cannot keep the worker forking.
_RESTART_SECONDS = 0.25


class ServedNetwork:
    """The caller makes one call at a time."""

    def __init__(
        self,
        records: SandboxRecords,
        listeners: Listeners,
        proxies: Proxies,
        on_close: Callable[["ServedNetwork"], None],
    ) -> None:
        self.id = records.sandbox_id
        self.records = records
        self.proxy: Proxy | None = None
        self._descriptors = [listener.fileno() for listener in listeners]
        self._proxies = proxies
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        # None while the VM is no tenant's, as in a pool.
        self._grant: Grant | None = None
        self._used_at = time.monotonic()
        self._reported_idle = 0.0
        self._restart: asyncio.TimerHandle | None = None

    @property
    def idle_seconds(self) -> float:
        """While it has a proxy, as that last reported."""
        return self._reported_idle if self.proxy else time.monotonic() - self._used_at

    def report_idle(self, seconds: float) -> None:
        self._reported_idle = seconds if 0 <= seconds < math.inf else 0

    async def bind(self, grant: Grant | None) -> None:
        """Returns once no connection is left that the grant forbids."""
        if grant:
            Egress(grant.policy, [])  # The caller is told of a bad rule, which would end a proxy.
        proxy, self._grant = self.proxy, grant
        if proxy and grant and proxy.process.tenant == tenant_of(grant.scope):
            self.records.scope = grant.scope
            request = RebindRequest(sandbox_id=self.id, grant=grant)
            if await proxy.process.order(proxy.process.stub.Rebind(request)) is None:
                await proxy.ended.wait()
            return
        if proxy and grant:
            proxy.process.dismiss()  # It is another tenant's, and could keep the listeners.
        await self._detach()
        self.records.scope = grant.scope if grant else ""
        if grant and allowed_rules(grant.policy):
            self._attach()
        else:
            self._await_traffic()

    async def close(self) -> None:
        await self._detach()
        self._on_close(self)

    def proxy_ended(self) -> None:
        self.proxy, self._used_at = None, time.monotonic()
        self._restart = self._loop.call_later(_RESTART_SECONDS, self._await_traffic)

    def _await_traffic(self) -> None:
        for descriptor in self._descriptors:
            self._loop.add_reader(descriptor, self._attach)

    def _stop_waiting(self) -> None:
        if self._restart:
            self._restart.cancel()
        for descriptor in self._descriptors:
            self._loop.remove_reader(descriptor)

    def _attach(self) -> None:
        proxy = self._proxies.for_tenant(tenant_of(self._grant.scope) if self._grant else None)
        request = AttachRequest(
            sandbox_id=self.id,
            grant=self._grant,
            descriptors=map(os.dup, self._descriptors),
            idle_seconds=self.idle_seconds,
        )
        self._stop_waiting()
        self._reported_idle = request.idle_seconds
        self.proxy, proxy.sandboxes[self.id] = proxy, self
        proxy.process.order(proxy.process.stub.Attach(request))

    async def _detach(self) -> None:
        if proxy := self.proxy:
            process = proxy.process
            if process.tenant is None:
                process.dismiss()
            if await process.order(process.stub.Detach(DetachRequest(sandbox_id=self.id))) is None:
                await proxy.ended.wait()
            self._proxies.release(proxy, self.id)
            self.proxy = None
        self._stop_waiting()
