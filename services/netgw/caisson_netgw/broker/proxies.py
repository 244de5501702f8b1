"""The proxies of this worker, and which sandboxes each serves."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from caisson_lib.base.tasks import Tasks
from caisson_netgw.broker.audit_queue import SandboxRecords
from caisson_netgw.broker.fork_client import ForkClient
from caisson_netgw.broker.placement import choose_proxy
from caisson_netgw.broker.proxy_process import ProxyProcess
from caisson_netgw.link.calls import Handler
from caisson_proto.netgw.v1.proxy_pb2 import SetLeaseRequest

# How long a tenant keeps a proxy that serves nothing.
_SPARE_SECONDS = 60
_MAX_SPARES = 4
_SPARE_CHECK_SECONDS = 5
# The tenant of the proxy that resolves names for the vmm, and so serves no guest. No scope has it.
RESOLVER = "/resolver"


class Served(Protocol):
    """A sandbox that a proxy serves."""

    records: SandboxRecords

    def proxy_ended(self) -> None: ...


@dataclass(eq=False)
class Proxy:
    process: ProxyProcess
    sandboxes: dict[str, Served] = field(default_factory=dict)
    needed_at: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


# Gives a proxy's handlers, which act for its sandboxes and for no others.
Handlers = Callable[[Mapping[str, Served]], Mapping[bytes, Handler]]


class Proxies:
    def __init__(self, forks: ForkClient, handlers_for: Handlers, most: int, tasks: Tasks) -> None:
        self._lease: SetLeaseRequest | None = None
        self._forks = forks
        self._handlers_for = handlers_for
        self._most = most
        self._tasks = tasks
        self._all: list[Proxy] = []

    def running(self) -> list[Proxy]:
        return [proxy for proxy in self._all if not proxy.process.link.closed.is_set()]

    def for_tenant(self, tenant: str | None) -> Proxy:
        """With None, a new one that nothing else is given."""
        own = [p for p in self.running() if tenant is not None and p.process.tenant == tenant]
        chosen = choose_proxy([len(proxy.sandboxes) for proxy in own], self._most)
        proxy = self._start(tenant) if chosen is None else own[chosen]
        proxy.needed_at = time.monotonic()
        return proxy

    def set_lease(self, until: float) -> None:
        if not self._lease or self._lease.until != until:
            self._lease = SetLeaseRequest(until=until)
            for proxy in self.running():
                proxy.process.order(proxy.process.stub.SetLease(self._lease))

    async def watch_spares(self) -> None:
        while True:
            self._dismiss_spares()
            await asyncio.sleep(_SPARE_CHECK_SECONDS)

    def _dismiss_spares(self) -> None:
        now = time.monotonic()
        spares = [proxy for proxy in self.running() if not proxy.sandboxes]
        for place, proxy in enumerate(sorted(spares, key=lambda each: -each.needed_at)):
            is_tenants = proxy.process.tenant != RESOLVER
            if now - proxy.needed_at > _SPARE_SECONDS or (is_tenants and place >= _MAX_SPARES):
                proxy.process.dismiss()

    def release(self, proxy: Proxy, sandbox_id: str) -> None:
        del proxy.sandboxes[sandbox_id]
        proxy.needed_at = time.monotonic()
        self._dismiss_spares()

    async def close(self) -> None:
        for proxy in (left := list(self._all)):
            proxy.process.dismiss()
        for proxy in left:
            await proxy.ended.wait()

    def _start(self, tenant: str | None) -> Proxy:
        proxy = Proxy(process := ProxyProcess(tenant))
        process.link.handlers = self._handlers_for(proxy.sandboxes)
        if self._lease:
            process.order(process.stub.SetLease(self._lease))
        self._all.append(proxy)
        self._tasks.spawn(self._run(proxy))
        return proxy

    async def _run(self, proxy: Proxy) -> None:
        try:
            await proxy.process.run(self._forks)
        finally:
            self._all.remove(proxy)
            proxy.ended.set()
            for sandbox in proxy.sandboxes.values():
                sandbox.proxy_ended()
