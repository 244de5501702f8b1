"""What the api asks of the vault and the scheduler, and what it does when they fail."""

import asyncio

import pytest

from caisson_api.auth import recheck
from caisson_api.clients import channels
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.model.scopes import within
from caisson_lib.rpc.caller import current_caller
from caisson_proto.api.v1 import file_pb2, key_pb2, sandbox_pb2, scope_pb2, tunnel_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN

always_fresh = pytest.mark.parametrize("fresh_seconds", [3600])
never_fresh = pytest.mark.parametrize("fresh_seconds", [0])
FILE = "/v1/sandboxes/box/files/stat?path=a"


@pytest.fixture(autouse=True)
def box(api, monkeypatch):
    """A public sandbox of acme's, with a file and a web server."""
    # A busy machine must not pass for an outage.
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 120)
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 120)
    for scope in ("acme", "acme-labs"):
        api.keys[f"{scope}-admin"] = Caller(key_id=f"{scope}-admin", scope=scope, role=ROLE_ADMIN)
    sandbox = sandbox_pb2.Sandbox(id="box", scope="acme", ingress={"public": True})

    async def get(request):
        if request.sandbox_id != "box":
            raise CaissonError(Reason.SANDBOX_NOT_FOUND, "No such sandbox.")
        return sandbox_pb2.GetSandboxResponse(sandbox=sandbox)

    async def update(request):
        if not within("acme", current_caller().scope):
            raise CaissonError(Reason.SANDBOX_NOT_FOUND, "No such sandbox.")
        sandbox.ingress.MergeFrom(request.ingress)
        return sandbox_pb2.UpdateSandboxResponse(sandbox=sandbox)

    async def tunnel(requests):
        await anext(requests)
        yield tunnel_pb2.OpenTunnelResponse()
        await anext(requests)
        yield tunnel_pb2.OpenTunnelResponse(data=b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    api.scheduler.script |= {"GetSandbox": get, "UpdateSandbox": update}
    api.one.script |= {"StatFile": answer(file_pb2.StatFileResponse()), "OpenTunnel": tunnel}
    return sandbox


def answer(response):
    async def method(request):
        return response

    return method


async def down(request):
    raise CaissonError(Reason.UNAVAILABLE, "Away.")


def take_down(peer):
    peer.script |= dict.fromkeys(peer.script, down)


async def status(api, key, path=FILE, method="GET", **options):
    reply = await api.http.request(method, path, headers={"x-api-key": key}, **options)
    return reply.status_code


async def by_token(api, key):
    token = derive(bytes(32), Purpose.ACCESS, Claim("box", key))
    return (await api.http.get("/health", headers={"x-access-token": token})).status_code


async def visit(api, sandbox_id="box"):
    return (await api.http.get("/", headers={"host": f"80-{sandbox_id}.localhost"})).status_code


async def make_private(api, key):
    body = {"ingress": {"public": False}}
    return await status(api, key, "/v1/sandboxes/box", "PATCH", json=body)


@always_fresh
async def test_200_calls_at_once_make_one_lookup_of_each_kind(api):
    async def call():
        await api.authenticator.admit_key({"x-api-key": "acme"})
        await api.router.unary(file_pb2.StatFileRequest(sandbox_id="box", path="a"))

    await asyncio.gather(*(call() for _ in range(200)))
    assert await asyncio.gather(*(visit(api) for _ in range(20))) == [200] * 20
    assert api.one.calls["StatFile"] == 200
    assert api.vault.calls == {"Authenticate": 1}
    assert api.scheduler.calls == {"LocateSandbox": 1, "GetSandbox": 1}


@always_fresh
async def test_a_bad_key_or_an_unknown_sandbox_is_not_asked_for_each_time(api, monkeypatch):
    monkeypatch.setattr("caisson_api.clients.cache.REFUSAL_SECONDS", 3600)
    for _ in range(3):
        assert (await status(api, "wrong"), await visit(api, "other")) == (401, 502)
    assert (api.vault.calls["Authenticate"], api.scheduler.calls["GetSandbox"]) == (1, 1)


async def test_another_tenants_lookup_of_a_sandbox_is_not_shared_with_its_owner(api):
    keys = ["acme-labs", "acme", "acme-labs", "acme"]
    assert await asyncio.gather(*(status(api, key) for key in keys)) == [404, 200, 404, 200]


@always_fresh
async def test_an_admin_empties_only_its_own_tenants_entries(api):
    api.vault.script["SetScope"] = answer(scope_pb2.SetScopeResponse())
    api.vault.script["RevokeKey"] = answer(
        key_pb2.RevokeKeyResponse(key={"scope": "acme-labs"}, issued_revoked=1)
    )
    for key in ("acme", "root", "acme-labs"):
        await status(api, key)
    admin = "acme-labs-admin"
    assert await status(api, admin, "/v1/scopes", "POST", json={"scope": "acme-labs/a"}) == 200
    assert await status(api, admin, "/v1/keys/issuer", "DELETE") == 200
    take_down(api.vault)
    assert await status(api, admin, "/v1/keys/acme", "DELETE") == 503
    asked = api.vault.calls["Authenticate"]
    assert (await status(api, "acme"), await status(api, "root")) == (200, 200)
    assert api.vault.calls["Authenticate"] == asked
    # It may descend from the revoked key.
    assert await status(api, "acme-labs") == 503


@always_fresh
async def test_a_revocation_that_is_refused_invalidates_nothing(api):
    async def unknown(request):
        raise CaissonError(Reason.NOT_FOUND, "No key has that id.")

    api.vault.script["RevokeKey"] = unknown
    for _ in range(3):
        assert await status(api, "acme") == 200
        assert await status(api, "acme-admin", "/v1/keys/nobody", "DELETE") == 404
    assert api.vault.calls["Authenticate"] == 2


@never_fresh
async def test_without_the_vault_a_known_key_works_in_sandboxes_and_nowhere_else(api):
    api.scheduler.script["DeleteSandbox"] = answer(sandbox_pb2.DeleteSandboxResponse())
    assert await status(api, "acme", "/v1/sandboxes/box", "DELETE") == 200
    assert await by_token(api, "root") == 204
    take_down(api.vault)
    assert (await status(api, "acme"), await by_token(api, "acme")) == (200, 204)
    assert await status(api, "acme", "/v1/sandboxes/box") == 200
    assert await status(api, "acme", "/v1/sandboxes/box", "DELETE") == 503
    assert await status(api, "acme-admin") == 503


@never_fresh
async def test_a_vault_that_hangs_counts_as_down(api, monkeypatch):
    assert await status(api, "acme") == 200
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 0.05)
    api.vault.script["Authenticate"] = lambda _: asyncio.Event().wait()
    assert await status(api, "acme") == 200


@never_fresh
@pytest.mark.parametrize("learnt", ["not at all", "by revoking", "from the key", "from a token"])
async def test_a_key_known_to_be_revoked_is_not_served_stale(api, learnt):
    assert (await status(api, "acme"), await by_token(api, "acme")) == (200, 204)
    if learnt == "by revoking":
        assert await status(api, "acme-admin", "/v1/keys/acme", "DELETE") == 200
    api.keys.pop("acme", None)
    if learnt.startswith("from"):
        assert await (status if learnt == "from the key" else by_token)(api, "acme") == 401
    take_down(api.vault)
    served = {await status(api, "acme"), await by_token(api, "acme")} & {200, 204}
    assert served == ({200, 204} if learnt == "not at all" else set())


@always_fresh
async def test_a_lookup_under_way_does_not_bring_back_a_revoked_key(api):
    authenticate, read, release = api.vault.script["Authenticate"], asyncio.Event(), asyncio.Event()

    async def slow(request):
        found = await authenticate(request)
        if request.key == "acme":
            read.set()
            await release.wait()
        return found

    api.vault.script["Authenticate"] = slow
    early = asyncio.create_task(status(api, "acme"))
    await read.wait()
    assert await status(api, "root", "/v1/keys/acme", "DELETE") == 200
    release.set()
    assert await early == 200
    assert (await status(api, "acme"), await by_token(api, "acme")) == (401, 401)


@never_fresh
@pytest.mark.parametrize("revoked", ["acme", "acme-labs"])
async def test_an_outage_does_not_spare_the_stream_of_a_key_revoked_here(api, monkeypatch, revoked):
    async def watch(request):
        await status(api, "root", f"/v1/keys/{revoked}", "DELETE")
        take_down(api.vault)
        yield file_pb2.WatchFilesResponse(path="news")

    monkeypatch.setattr(recheck, "RECHECK_SECONDS", 0)
    api.one.script["WatchFiles"] = watch
    path = "/v1/sandboxes/box/files/watch?path=a"
    reply = await api.http.get(path, headers={"x-api-key": "acme"})
    assert ("news" in reply.text) == (revoked != "acme")


@never_fresh
@pytest.mark.parametrize("learnt", ["not at all", "by updating", "by reading", "from a visit"])
async def test_a_port_known_to_be_private_is_not_served_stale(api, box, learnt):
    assert await visit(api) == 200
    box.ingress.public = False
    if learnt == "by updating":
        assert await make_private(api, "acme") == 200
    elif learnt == "by reading":
        assert await status(api, "acme", "/v1/sandboxes/box") == 200
    elif learnt == "from a visit":
        assert await visit(api) == 403
    take_down(api.scheduler)
    assert await visit(api) == {"not at all": 200, "from a visit": 403}.get(learnt, 503)


@never_fresh
async def test_a_failed_update_closes_a_port_only_if_it_was_the_owners(api):
    assert await visit(api) == 200
    take_down(api.scheduler)
    assert (await make_private(api, "acme-labs"), await visit(api)) == (503, 200)
    assert (await make_private(api, "acme"), await visit(api)) == (503, 503)
