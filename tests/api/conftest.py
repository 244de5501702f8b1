"""The real api, between real clients and scripted peers that can fail at a chosen moment."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from ipaddress import ip_address
from types import SimpleNamespace

import httpx
import pytest

from caisson_api.auth import api_keys, ingress_cache, port_service
from caisson_api.frontends.grpc import serve_grpc
from caisson_api.http.server import serve_http
from caisson_api.main import assembled
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_lib.rpc.serve import serve
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import (
    build_pb2,
    file_pb2,
    key_pb2,
    process_pb2,
    sandbox_pb2,
    scope_pb2,
    tunnel_pb2,
)
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN, ROLE_USE
from caisson_proto.scheduler.v1 import fleet_pb2
from caisson_proto.vault.v1 import authentication_pb2
from caisson_proto.vmm.v1 import builder_pb2


class Peer:
    """A servicer whose methods a test sets, at any time, in `script`."""

    def __init__(self):
        self.script = {}
        self.calls = Counter()

    def __getattr__(self, method):
        def run(request):
            self.calls[method] += 1
            return self.script[method](request)

        return run


@pytest.fixture
def fresh_seconds():
    """How long answers stay fresh. A test may parametrize it."""
    return api_keys.FRESH_SECONDS


@pytest.fixture
async def api(tmp_path_factory, monkeypatch, fresh_seconds):
    for module in (api_keys, ingress_cache, port_service):
        monkeypatch.setattr(module, "FRESH_SECONDS", fresh_seconds)
    folder = tmp_path_factory.mktemp("api")
    home = SimpleNamespace(socket=lambda name: f"unix:{folder}/{name}")
    vault, scheduler, workers = Peer(), Peer(), {"one": Peer(), "two": Peer()}
    keys = {
        "root": Caller(key_id="root", role=ROLE_ADMIN),
        "acme": Caller(key_id="acme", scope="acme", role=ROLE_USE),
        "acme-labs": Caller(key_id="acme-labs", scope="acme-labs", role=ROLE_USE),
    }
    # The sandbox `box` belongs to acme. Each search finds it on the next worker, then on the last.
    whereabouts = ["one"]

    async def authenticate(request):
        if request.key not in keys:
            raise CaissonError(Reason.UNAUTHENTICATED, "Unknown key.")
        return authentication_pb2.AuthenticateResponse(caller=keys[request.key])

    async def check_key(request):
        found = await authenticate(authentication_pb2.AuthenticateRequest(key=request.key_id))
        return authentication_pb2.CheckKeyResponse(caller=found.caller)

    async def token_key(request):
        return authentication_pb2.GetTokenKeyResponse(key=bytes(32))

    async def find_scope(request):
        return authentication_pb2.FindScopeResponse(exists=True)

    async def revoke(request):
        return key_pb2.RevokeKeyResponse(key={"scope": keys.pop(request.key_id).scope})

    async def locate(request):
        if request.sandbox_id != "box" or not within("acme", current_caller().scope):
            raise CaissonError(Reason.SANDBOX_NOT_FOUND, "No such sandbox.")
        worker = whereabouts.pop(0) if whereabouts[1:] else whereabouts[0]
        return fleet_pb2.LocateSandboxResponse(address=home.socket(worker), scope="acme")

    vault.script |= {"Authenticate": authenticate, "RevokeKey": revoke}
    vault.script |= {"CheckKey": check_key, "GetTokenKey": token_key, "FindScope": find_scope}
    scheduler.script["LocateSandbox"] = locate

    def serving(name, peer, *modules):
        services = (s for module in modules for s in module.DESCRIPTOR.services_by_name.values())
        return serve(home.socket(name), dict.fromkeys(services, peer))

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(serving("vault", vault, authentication_pb2, key_pb2, scope_pb2))
        await enter(serving("scheduler", scheduler, fleet_pb2, sandbox_pb2, build_pb2))
        for name, worker in workers.items():
            await enter(serving(name, worker, process_pb2, file_pb2, tunnel_pb2, builder_pb2))
        settings = Settings.model_construct(home=home)
        parts = await enter(assembled(settings))
        port = await enter(serve_http(parts.app, ip_address("127.0.0.1"), 0))
        grpc_port = await enter(serve_grpc(parts.authenticator, parts.router, "127.0.0.1:0"))
        client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}",
            headers={"x-api-key": "root"},
            timeout=120,
            verify=False,
            trust_env=False,
        )
        yield SimpleNamespace(
            http=await enter(client),
            connect=lambda: asyncio.open_connection("127.0.0.1", port),
            grpc_address=f"127.0.0.1:{grpc_port}",
            **parts._asdict(),
            vault=vault,
            keys=keys,
            scheduler=scheduler,
            whereabouts=whereabouts,
            address_of=home.socket,
            **workers,
        )
