"""Puts the api together: authentication and routing, and the front ends over them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from starlette.types import ASGIApp

from caisson_api.auth.api_keys import ApiKeys
from caisson_api.auth.authenticator import Authenticator
from caisson_api.auth.ingress_cache import IngressCache
from caisson_api.auth.port_service import PortService
from caisson_api.auth.rate_limits import RateLimits
from caisson_api.auth.scopes import require_scope
from caisson_api.auth.signed_urls import SignedUrls
from caisson_api.auth.tokens import Tokens
from caisson_api.clients import lease_clock
from caisson_api.clients.cache import Caches
from caisson_api.clients.channels import outage_timeout
from caisson_api.frontends.console.app import Console
from caisson_api.frontends.e2b.app import with_e2b
from caisson_api.frontends.e2b.routes import E2bContext
from caisson_api.frontends.grpc import serve_grpc
from caisson_api.frontends.ports.access import PortAccess
from caisson_api.frontends.ports.app import PortProxy
from caisson_api.frontends.rest.app import rest_app
from caisson_api.http.server import serve_http
from caisson_api.http.tls import reloading_tls
from caisson_api.routing.build_uploads import write_upload
from caisson_api.routing.locations import Locations
from caisson_api.routing.router import Router
from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.serve import serve
from caisson_lib.rpc.transport import Transport
from caisson_lib.rpc.worker_channels import WorkerChannels
from caisson_lib.settings import Settings
from caisson_lib.settings.api import authority
from caisson_proto.api.v1 import build_pb2, key_pb2, port_pb2, sandbox_pb2, scope_pb2, tenant_pb2
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub
from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceStub


class Api(NamedTuple):
    app: ASGIApp
    authenticator: Authenticator
    router: Router
    tokens: Tokens
    signed_urls: SignedUrls
    tick_leases: Callable[[], Awaitable[None]]


@asynccontextmanager
async def assembled(settings: Settings) -> AsyncIterator[Api]:
    """All but the listeners."""
    api, transport = settings.api, Transport(settings, "api")
    async with (
        transport.dial("scheduler") as scheduler,
        transport.dial("vault") as vault,
        WorkerChannels(transport) as workers,
        AsyncExitStack() as exits,
    ):
        fleet, authentication = FleetServiceStub(scheduler), AuthenticationServiceStub(vault)
        scheduler_caches = Caches(exits, partial(outage_timeout, scheduler), api.stale_seconds)
        vault_caches = Caches(exits, partial(outage_timeout, vault), api.stale_seconds)

        keys = ApiKeys(authentication, vault_caches)
        authenticator = Authenticator(keys, RateLimits(authentication, vault_caches.timeout))
        tokens = Tokens(authentication, vault_caches)
        signed_urls = SignedUrls(fleet, tokens, scheduler_caches)
        ingress = IngressCache(scheduler, scheduler_caches)
        ports = PortService(fleet, tokens, ingress, scheduler_caches, api.ingress)
        router = Router(
            channels={"scheduler": scheduler, "vault": vault},
            locations=Locations(scheduler, workers, scheduler_caches),
            require_scope=partial(require_scope, authentication, scheduler),
            handlers={
                build_pb2.WriteUploadRequest: partial(write_upload, fleet, workers),
                port_pb2.GetPortAccessRequest: ports.get_access,
                port_pb2.ListLinksRequest: ports.list_links,
                port_pb2.RevokeLinkRequest: ports.revoke_link,
            },
            observers={
                key_pb2.RevokeKeyRequest: keys.after_revoke,
                scope_pb2.SetScopeRequest: keys.after_scope_change,
                scope_pb2.DeleteScopeRequest: keys.after_scope_change,
                tenant_pb2.EraseTenantRequest: keys.after_scope_change,
                sandbox_pb2.UpdateSandboxRequest: ingress.after_update,
                sandbox_pb2.DeleteSandboxRequest: ingress.invalidate,
                sandbox_pb2.GetSandboxRequest: ingress.after_get,
                sandbox_pb2.ListSandboxesRequest: ingress.after_list,
            },
        )

        # Innermost first. Each passes on the requests that are not its own.
        app = rest_app(authenticator, router)
        app = with_e2b(partial(E2bContext, api, authenticator, router, tokens, signed_urls), app)
        app = Console(authenticator, authentication, app)
        access = PortAccess(authenticator, tokens, ingress, ports, api.ingress.scheme)
        app = PortProxy(access, router, str(api.ingress.hostname), app)
        tick_leases = partial(lease_clock.tick, authentication, fleet)
        yield Api(app, authenticator, router, tokens, signed_urls, tick_leases)


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    host, grpc_port = settings.api.host, settings.api.grpc_port
    async with reloading_tls(settings.api) as tls, assembled(settings) as api:
        context, credentials = (tls.context, tls.grpc_credentials()) if tls else (None, None)
        async with (
            serve_http(api.app, host, settings.api.port, context),
            serve_grpc(api.authenticator, api.router, authority(host, grpc_port), credentials),
            # Health alone, for the supervisor.
            serve(settings.home.listener("api"), {}),
            Tasks() as tasks,
        ):
            tasks.every(lease_clock.TICK_SECONDS, api.tick_leases)
            yield
