"""Puts the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.serve import serve, service_of
from caisson_lib.settings import Settings
from caisson_netgw.broker.broker import open_broker
from caisson_netgw.namespaces.registry import open_registry
from caisson_netgw.rpc.servicer import NetworkServicer
from caisson_proto.netgw.v1 import network_pb2


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    async with (
        open_broker(settings) as broker,
        Tasks() as tasks,
        open_registry(settings, tasks, broker.open_server) as registry,
        serve(
            settings.home.socket("netgw"),
            {service_of(network_pb2): NetworkServicer(registry, tasks, broker)},
        ),
    ):
        yield
