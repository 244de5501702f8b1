"""Puts the api together: one core, and the front ends over it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from caisson_api.clients.backends import Backends
from caisson_api.frontends.console.app import Console
from caisson_api.frontends.e2b.app import with_e2b
from caisson_api.frontends.grpc import serve_grpc
from caisson_api.frontends.ports.app import Ingress
from caisson_api.frontends.rest.app import rest_app
from caisson_api.http.server import serve_http
from caisson_api.http.tls import reloading_tls
from caisson_api.routing import leases
from caisson_api.routing.router import Relay
from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.serve import serve
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_lib.settings.api import authority


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    api = settings.api
    async with reloading_tls(api) as tls, Backends(Transport(settings, "api")) as backends:
        relay = Relay(backends)
        console = Console(relay, backends, with_e2b(relay, api, rest_app(relay)))
        app = Ingress(relay, api, console)
        context, credentials = (tls.context, tls.grpc_credentials()) if tls else (None, None)
        async with (
            serve_http(app, api.host, api.port, context),
            serve_grpc(relay, authority(api.host, api.grpc_port), credentials),
            # Health alone, for the supervisor.
            serve(settings.home.socket("api"), {}),
            Tasks() as tasks,
        ):
            tasks.every(leases.TICK_SECONDS, partial(leases.tick, backends))
            yield
