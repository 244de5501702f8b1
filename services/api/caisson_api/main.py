"""Puts the api together: one core, and the front ends over it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from caisson_api.console.app import Console
from caisson_api.core import leases
from caisson_api.core.backends import Backends
from caisson_api.core.relay import Relay
from caisson_api.e2b.app import with_e2b
from caisson_api.http_server import serve_http
from caisson_api.ingress.app import Ingress
from caisson_api.public_grpc import serve_grpc
from caisson_api.rest.app import rest_app
from caisson_api.tls import reloading_tls
from caisson_lib.cluster.member import Member
from caisson_lib.serve import serve
from caisson_lib.settings import Settings
from caisson_lib.settings.api import authority
from caisson_lib.tasks import Tasks


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    api = settings.api
    async with reloading_tls(api) as tls, Backends(Member(settings, "api")) as backends:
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
