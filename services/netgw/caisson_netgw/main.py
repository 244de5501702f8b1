"""Puts the service together."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from caisson_lib.serve import serve
from caisson_lib.settings import Settings
from caisson_lib.tasks import Tasks
from caisson_netgw.network.listeners import Listeners
from caisson_netgw.network.registry import open_registry
from caisson_netgw.servicer import NetworkServicer
from caisson_proto.netgw.v1 import network_pb2
from caisson_proto.vault.v1.grant_pb2 import Grant


class _ShutGate:
    """Refuses everything."""

    def __init__(self, sandbox_id: str, listeners: Listeners) -> None:
        self._since = time.monotonic()
        listeners.streams.close()
        listeners.queries.close()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._since

    def bind(self, grant: Grant) -> None:
        pass

    def close(self) -> None:
        pass


async def _no_trust() -> network_pb2.GetTrustResponse:
    return network_pb2.GetTrustResponse()


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    async with Tasks() as tasks, open_registry(settings, tasks, _ShutGate) as registry:
        service = network_pb2.DESCRIPTOR.services_by_name["NetworkService"]
        servicer = NetworkServicer(registry, tasks, _no_trust)
        async with serve(settings.home.socket("netgw"), {service: servicer}):
            yield
