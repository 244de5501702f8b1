"""Puts the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.serve import serve, service_of
from caisson_lib.settings import Settings
from caisson_netgw.namespaces.registry import open_registry
from caisson_netgw.rpc.servicer import NetworkServicer
from caisson_netgw.supervisor.supervisor import open_supervisor
from caisson_proto.netgw.v1 import network_pb2


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    async with (
        open_supervisor(settings) as supervisor,
        Tasks() as tasks,
        open_registry(settings, tasks, supervisor.open_server) as registry,
        serve(
            settings.home.socket("netgw"),
            {service_of(network_pb2): NetworkServicer(registry, tasks, supervisor)},
        ),
    ):
        yield
