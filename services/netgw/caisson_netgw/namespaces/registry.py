"""The networks of this worker."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.failpoints import failpoint
from caisson_lib.base.locks import Locks
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings import Settings
from caisson_netgw.namespaces.listeners import Listeners
from caisson_netgw.namespaces.namespace import Namespace, unpin
from caisson_netgw.namespaces.pool import NamespacePool
from caisson_netgw.namespaces.records import Records
from caisson_netgw.namespaces.vm_process import identify, is_alive
from caisson_proto.vault.v1.grant_pb2 import Grant


class Server(Protocol):
    """Serves one sandbox's listeners. It allows nothing until it is bound."""

    @property
    def idle_seconds(self) -> float: ...

    async def bind(self, grant: Grant | None) -> None: ...

    async def close(self) -> None: ...


OpenServer = Callable[[str, Listeners], Server]


@dataclass
class Network:
    namespace: Namespace
    server: Server
    # None while the VM is no tenant's.
    grant: Grant | None = None

    async def bind(self, grant: Grant | None) -> None:
        await self.server.bind(grant)
        self.grant = grant


class NetworkRegistry:
    def __init__(self, records: Records, pool: NamespacePool, open_server: OpenServer) -> None:
        self.networks: dict[str, Network] = {}
        self._records = records
        self._pool = pool
        self._open_server = open_server
        self._locks = Locks()

    async def create(self, sandbox_id: str, grant: Grant | None, tap_owner: int) -> Network:
        async with self._locks.of(sandbox_id):
            old = self.networks.get(sandbox_id)
            if old and old.namespace.process and not is_alive(old.namespace.process):
                await self._remove(sandbox_id, old.namespace)
            if sandbox_id not in self.networks:
                namespace = await self._pool.take()
                try:
                    if tap_owner:
                        await asyncio.to_thread(namespace.give_tap, tap_owner)
                    await failpoint("netgw.create.taken")
                    self.attach(sandbox_id, namespace)
                    await self._bind(sandbox_id, grant)
                except BaseException:
                    await self._remove(sandbox_id, namespace)
                    raise
            elif grant:
                await self._bind(sandbox_id, grant)
            return self.networks[sandbox_id]

    def attach(self, sandbox_id: str, namespace: Namespace) -> Network:
        server = self._open_server(sandbox_id, namespace.listeners)
        self.networks[sandbox_id] = Network(namespace, server)
        return self.networks[sandbox_id]

    async def bind(self, sandbox_id: str, grant: Grant) -> None:
        async with self._locks.of(sandbox_id):
            await self._bind(sandbox_id, grant)

    async def _bind(self, sandbox_id: str, grant: Grant | None) -> None:
        network = self._find(sandbox_id)
        await network.bind(grant)
        self._records.save(sandbox_id, network.namespace, grant)

    async def hand_over(self, sandbox_id: str, pid: int) -> None:
        """The mount stays if the process is out of sight, as in another pid namespace."""
        async with self._locks.of(sandbox_id):
            network = self._find(sandbox_id)
            if process := identify(pid, network.namespace.pin):
                handed_over = replace(network.namespace, process=process)
                self._records.save(sandbox_id, handed_over, network.grant)
                network.namespace = handed_over
                await failpoint("netgw.hand_over.recorded")
                await asyncio.to_thread(unpin, handed_over.pin)

    async def move(self, sandbox_id: str, new_id: str, closed: bool) -> None:
        if sandbox_id == new_id:
            return
        first, second = sorted((sandbox_id, new_id))
        async with self._locks.of(first), self._locks.of(second):
            if sandbox_id not in self.networks:
                return
            if other := self.networks.get(new_id):
                await self._remove(new_id, other.namespace)
            self._records.move(sandbox_id, new_id)
            old = self.networks.pop(sandbox_id)
            await old.server.close()
            moved = self.attach(new_id, old.namespace)
            await moved.bind(None if closed else old.grant)
            moved.grant = old.grant

    def _find(self, sandbox_id: str) -> Network:
        network = self.networks.get(sandbox_id)
        if not network:
            raise CaissonError(
                Reason.NOT_FOUND, f"Sandbox {sandbox_id} has no network on this worker."
            )
        return network

    async def delete(self, sandbox_id: str) -> None:
        async with self._locks.of(sandbox_id):
            if network := self.networks.get(sandbox_id):
                await self._remove(sandbox_id, network.namespace)

    async def _remove(self, sandbox_id: str, namespace: Namespace) -> None:
        self._records.forget(sandbox_id)
        if network := self.networks.pop(sandbox_id, None):
            await network.server.close()
        await failpoint("netgw.delete.forgotten")
        await asyncio.to_thread(namespace.remove)


@asynccontextmanager
async def open_registry(
    settings: Settings, tasks: Tasks, open_server: OpenServer
) -> AsyncIterator[NetworkRegistry]:
    """Adopts the networks that it finds, and leaves them for the next netgw when it ends."""
    records = Records(settings.home)
    found = await asyncio.to_thread(records.recover)
    spare, limit = settings.netgw.spare_namespaces, settings.netgw.max_mib_per_second_per_sandbox
    async with NamespacePool(records.namespaces, spare, limit, tasks) as pool:
        registry = NetworkRegistry(records, pool, open_server)
        try:
            for sandbox_id, record in found.items():
                pin = records.namespaces / record.namespace
                process = record.process if record.HasField("process") else None
                if namespace := await asyncio.to_thread(Namespace.adopt, pin, process, limit):
                    grant = record.grant if record.HasField("grant") else None
                    await registry.attach(sandbox_id, namespace).bind(grant)
                else:
                    records.forget(sandbox_id)
            yield registry
        finally:
            left = list(registry.networks.values())
            await asyncio.gather(*(network.server.close() for network in left))
            for network in left:
                network.namespace.listeners.close()
