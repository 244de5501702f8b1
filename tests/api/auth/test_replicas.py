"""Rates and tokens with two real apis, each on its own real vault, and one database."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import ip_address
from types import SimpleNamespace

import grpc
import httpx
import pytest

from caisson_api.auth.api_keys import FRESH_SECONDS
from caisson_api.clients import channels
from caisson_api.frontends.grpc import serve_grpc
from caisson_api.http.server import serve_http
from caisson_api.main import assembled
from caisson_api.model.tokens import Purpose
from caisson_lib.base.errors import TRAILER, Reason
from caisson_lib.settings import Settings
from caisson_proto.api.v1.error_pb2 import Error
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_proto.api.v1.scope_pb2 import GetScopeRequest
from caisson_proto.api.v1.scope_pb2_grpc import ScopeServiceStub
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.vault import Replicas, refused


@asynccontextmanager
async def api_of(vault):
    async with (
        assembled(Settings(home=vault.home)) as parts,
        serve_http(parts.app, ip_address("127.0.0.1"), 0) as port,
        serve_grpc(parts.authenticator, parts.router, "127.0.0.1:0") as grpc_port,
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=120, verify=False, trust_env=False
        ) as http,
    ):
        yield SimpleNamespace(**parts._asdict(), http=http, grpc_address=f"127.0.0.1:{grpc_port}")


@pytest.fixture
async def pair(tmp_path, database_url, monkeypatch):  # noqa: F811
    # A busy machine must not pass for an outage.
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 120)
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 120)
    replicas = Replicas(tmp_path, database_url)
    async with AsyncExitStack() as stack:
        second_vault = await stack.enter_async_context(AsyncExitStack())
        vault = await stack.enter_async_context(replicas.start("a"))
        other = await second_vault.enter_async_context(replicas.start("b"))
        apis = [await stack.enter_async_context(api_of(each)) for each in (vault, other)]
        yield SimpleNamespace(
            vault=vault, apis=apis, sql=replicas.sql, stop_second_vault=second_vault.aclose
        )


def ask(api, key, path="/v1/scope", method="GET", **options):
    return api.http.request(method, path, headers={"x-api-key": key.token}, **options)


async def flood(pair, key, calls):
    replies = await asyncio.gather(*(ask(pair.apis[n % 2], key) for n in range(calls)))
    return Counter(reply.status_code for reply in replies)


async def test_a_rate_is_exact_across_replicas_and_binds_the_sum_of_what_is_below(pair):
    await pair.vault.SetScope(scope="acme", api_rate="40/day")
    await pair.vault.SetScope(scope="acme/a", api_rate="7/day")
    a, b, c, outsider = [
        await pair.vault.CreateKey(scope=scope)
        for scope in ("acme/a/deep", "acme/b", "acme/c", "acme-labs")
    ]
    assert await flood(pair, a, 30) == {200: 7, 429: 23}
    # The calls that acme/a refused have cost acme nothing.
    one, two, free = await asyncio.gather(*(flood(pair, key, 50) for key in (b, c, outsider)))
    assert one + two == {200: 33, 429: 67} and free == {200: 50}

    await pair.vault.SetScope(scope="acme", api_rate="45/day")
    assert await flood(pair, b, 10) == {200: 5, 429: 5}
    await pair.vault.SetScope(scope="acme", api_rate="")
    assert await flood(pair, b, 10) == {200: 10}
    assert await flood(pair, a, 2) == {429: 2}


async def test_every_front_end_says_how_long_to_wait_and_that_wait_is_enough(pair):
    await pair.vault.SetScope(scope="acme", api_rate="1/hour")
    key, (api, other) = await pair.vault.CreateKey(scope="acme"), pair.apis
    assert (await ask(api, key)).is_success

    rest, e2b = await ask(other, key), await ask(other, key, "/v2/sandboxes")
    assert (rest.status_code, e2b.status_code) == (429, 429)
    assert rest.json()["reason"] == "ERROR_REASON_RATE_LIMITED"
    assert "1/hour of scope acme" in rest.json()["message"]
    assert rest.json()["retry_after_seconds"] == int(rest.headers["retry-after"])
    assert "should-retry" not in e2b.headers
    async with grpc.aio.insecure_channel(api.grpc_address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await ScopeServiceStub(channel).GetScope(
                GetScopeRequest(), metadata=[("x-api-key", key.token)]
            )
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    wait = Error.FromString(refusal.value.trailing_metadata()[TRAILER]).retry_after_seconds
    assert 3000 < wait <= int(e2b.headers["retry-after"]) <= 3600

    age = "UPDATE call_meters SET slice_times[1] = slice_times[1] - $1"
    await pair.sql(age, 3000)
    assert await flood(pair, key, 2) == {429: 2}
    await pair.sql(age, wait - 3000)
    assert await flood(pair, key, 2) == {200: 1, 429: 1}


async def test_a_spent_rate_leaves_a_way_to_revoke_a_key_and_to_lift_the_rate(pair):
    root = await pair.vault.CreateKey(role=ROLE_ADMIN)
    admin = await pair.vault.CreateKey(scope="acme", role=ROLE_ADMIN)
    leaked, api = await pair.vault.CreateKey(scope="acme"), pair.apis[0]
    await pair.vault.SetScope(scope="/", api_rate="1/day")
    assert await flood(pair, leaked, 2) == {200: 1, 429: 1}
    assert (await ask(api, admin)).status_code == 429
    assert (await ask(api, leaked, "/v1/keys")).status_code == 429
    assert (await ask(api, admin, "/v1/keys")).is_success
    assert (await ask(api, admin, f"/v1/keys/{leaked.key.id}", "DELETE")).is_success

    lift = {"scope": "/", "api_rate": ""}
    assert (await ask(api, root, "/v1/scopes", "POST", json=lift)).is_success
    own = await ask(api, admin, "/v1/scopes", "POST", json=lift | {"scope": "acme"})
    assert own.status_code == 403


async def token_of(api, key):
    await api.authenticator.admit_key({"x-api-key": key.token})
    return await api.tokens.mint(Purpose.ACCESS, "box")


async def present(api, token):
    sandbox_id, key_id = await api.tokens.claim(Purpose.ACCESS, token)
    await api.authenticator.admit_token(key_id, sandbox_id)


@pytest.mark.parametrize("ending", ["revoked", "expired"])
async def test_a_token_ends_with_its_key_on_every_replica(pair, ending):
    keys = [await pair.vault.CreateKey(scope="acme") for _ in range(2)]
    doomed, kept = [await token_of(pair.apis[0], key) for key in keys]
    for api in pair.apis:
        await present(api, doomed)
    if ending == "revoked":
        await pair.vault.RevokeKey(key_id=keys[0].key.id)
    else:
        await pair.sql("UPDATE keys SET expires_at = now() WHERE id = $1", keys[0].key.id)
    await asyncio.sleep(FRESH_SECONDS)
    for api in pair.apis:
        with refused(Reason.UNAUTHENTICATED, ending):
            await present(api, doomed)
        await present(api, kept)


async def test_a_tokens_calls_count_and_go_on_while_the_vault_is_down(pair, monkeypatch):
    await pair.vault.SetScope(scope="acme", api_rate="3/day")
    api = pair.apis[1]
    kept, gone = [await pair.vault.CreateKey(scope="acme") for _ in range(2)]
    token, ended = await token_of(api, kept), await token_of(api, gone)
    await pair.vault.RevokeKey(key_id=gone.key.id)
    await asyncio.sleep(FRESH_SECONDS)
    await present(api, token)
    with refused(Reason.RATE_LIMITED):
        await present(api, token)
    with refused(Reason.UNAUTHENTICATED):
        await present(api, ended)

    await pair.stop_second_vault()
    monkeypatch.setattr(channels, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(channels, "CONNECT_SECONDS", 0.1)
    await asyncio.sleep(FRESH_SECONDS)
    await present(api, token)
    # It waits for the vault, since the last answer was a refusal.
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(present(api, ended), 0.5)
