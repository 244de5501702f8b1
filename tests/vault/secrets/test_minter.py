"""Replicas mint tokens from a real token server on loopback."""

import asyncio
import json
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from caisson_host.trial.certificates import Authority
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.audit_pb2 import AUDIT_OUTCOME_FAILED
from caisson_vault.secrets import minter
from tests.support.testbed.messages import Response
from tests.support.testbed.token_server import token_server
from tests.support.vault import HOST, refused


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"), "tokens")


@pytest.fixture
def server(authority):
    with token_server(authority.issue(["api.test"]), "127.0.0.1") as running:
        yield running


@pytest.fixture
def network(authority):
    hosts = {"api.test": "127.0.0.1"}
    return {"hosts": hosts, "allow_private": ["127.0.0.1/32"], "upstream_ca": authority.root}


@pytest.fixture
async def vault(replicas, network):
    async with replicas.start("a", netgw=network) as vault:
        yield vault


@pytest.fixture
async def other(replicas, network, vault):
    async with replicas.start("b", netgw=network) as other:
        yield other


@pytest.fixture
def later(monkeypatch):
    """Moves the clock by which the vault judges tokens."""

    def move(seconds):
        offset[0] += seconds

    offset = [0]
    monkeypatch.setattr(minter, "time", SimpleNamespace(time=lambda: time.time() + offset[0]))
    return move


@pytest.fixture
def held_up(server):
    """Keeps each answer back until the test lets it go."""
    asked, go = threading.Event(), threading.Event()

    def wait(_, response):
        asked.set()
        go.wait(60)
        return response

    server.tamper = wait
    yield SimpleNamespace(asked=lambda: asyncio.to_thread(asked.wait, 60), go=go.set)
    go.set()


async def store(vault, server, kind="oauth-refresh", **options):
    value, options = server.secret(kind, **options)
    await vault.secret(value=value, binding={"hosts": [HOST], "kind": kind, "options": options})
    await vault.grant()


async def renew(vault, **fields):
    fields = {"worker_id": "w1", "sandbox_id": "box", "name": "TOKEN", **fields}
    return (await vault.RenewToken(**fields)).error


async def token(vault):
    return (await vault.held())["TOKEN"].value.decode()


@pytest.mark.parametrize(
    ("kind", "options", "asked"),
    [
        (
            "oauth-client",
            {"scope": "a b", "audience": "shop"},
            {"scope": "a b", "audience": "shop"},
        ),
        ("oauth-client", {"client_auth": "POST"}, {"client_id": "urn:shop client"}),
        ("oauth-refresh", {}, {"grant_type": "refresh_token"}),
        (
            "github-app",
            {"repositories": "shop, docs", "permissions": "contents:read,issues=write"},
            {
                "repositories": ["shop", "docs"],
                "permissions": {"contents": "read", "issues": "write"},
            },
        ),
        (
            "google",
            {"subject": "me@shop.test"},
            {"sub": "me@shop.test", "scope": "https://www.googleapis.com/auth/cloud-platform"},
        ),
    ],
)
async def test_only_the_token_leaves_the_vault(replicas, vault, server, kind, options, asked):
    await store(vault, server, kind, **options)
    assert await token(vault) == "" and await renew(vault) == "" and await renew(vault) == ""
    assert [await token(vault)] == server.tokens and asked.items() <= server.asked[0].items()
    minted = (await vault.held())["TOKEN"].minted
    assert minted.expire_time - minted.renew_time == 300
    assert 3500 < minted.expire_time - time.time() <= 3600
    shown = f"{await vault.held()} {await vault.ListSecrets()} {await vault.records()}"
    assert not any(each in shown for each in server.lasting)
    dump = await replicas.dump()
    assert not any(e in dump or e.encode().hex() in dump for e in server.lasting + server.tokens)


async def test_only_a_holder_can_have_a_token_minted(vault, server):
    await store(vault, server)
    await vault.grant("bare", secrets=())
    await renew(vault, sandbox_id="bare")
    await renew(vault, worker_id="w2")
    assert not server.requests


async def test_replicas_never_spend_a_refresh_token_twice(vault, other, server, later):
    await store(vault, server)
    for number in range(1, 6):
        assert set(await asyncio.gather(*map(renew, [vault, other] * 8))) == {""}
        assert len(server.tokens) == number and await token(other) == server.tokens[-1]
        later(3400)
    assert not server.reused
    await vault.RotateRootKey()
    assert await renew(other) == "" and len(server.tokens) == 6


async def test_a_401_renews_a_token_but_not_a_new_one(vault, server, later):
    await store(vault, server)
    for seconds, tokens in ((0, 1), (30, 1), (40, 2), (1, 2)):
        later(seconds)
        await renew(vault, rejected=True)
        assert len(server.tokens) == tokens


async def test_no_token_still_works_when_gateways_stop_redacting_it(vault, server, later):
    """They are given the last two, and a guest can provoke a 401 at any time."""
    await store(vault, server)
    minted, now = [], 0
    for seconds in (0, 70, 70, 70, 3200, 100, 100, 70, 70):
        later(seconds)
        now += seconds
        await renew(vault, rejected=True)
        minted += [now] * (len(server.tokens) - len(minted))
    assert len(minted) > 2
    assert all(third - first >= 3600 for first, third in zip(minted, minted[2:], strict=False))


async def test_an_answer_outlives_its_caller_and_a_stop(replicas, network, server, held_up, later):
    async with replicas.start("a", netgw=network) as vault:
        await store(vault, server)
        caller = asyncio.create_task(renew(vault))
        await held_up.asked()
        caller.cancel()
        asyncio.get_running_loop().call_later(0.5, held_up.go)
    async with replicas.start("a", netgw=network) as vault:
        assert [await token(vault)] == server.tokens
        later(3600)
        assert await renew(vault) == "" and len(server.tokens) == 2


async def test_an_answer_outlives_an_outage_longer_than_its_lease(
    replicas, vault, other, server, monkeypatch, later
):
    monkeypatch.setattr(minter, "GRACE_SECONDS", 3)
    await store(vault, server)
    real, down, tried = minter.Minter._store, [True], asyncio.Event()

    async def store_unless_down(*arguments):
        if down[0]:
            tried.set()
            raise CaissonError(Reason.UNAVAILABLE, "The database is away.")
        await real(*arguments)

    monkeypatch.setattr(minter.Minter, "_store", store_unless_down)
    first = asyncio.create_task(renew(vault))
    await tried.wait()
    ((lease,),) = await replicas.sql("UPDATE secrets SET mint_after = now() RETURNING mint_lease")
    second = asyncio.create_task(renew(other))
    while await replicas.sql("SELECT FROM secrets WHERE mint_lease = $1", lease):
        await asyncio.sleep(0.01)
    down[0] = False
    assert await asyncio.gather(first, second) == ["", ""] and len(server.requests) == 1
    later(3600)
    assert await renew(other) == "" and len(server.tokens) == 2


async def test_the_lease_of_a_dead_replica_is_taken_over(replicas, vault, server, monkeypatch):
    monkeypatch.setattr(minter, "GRACE_SECONDS", 0)
    await store(vault, server)
    await replicas.sql("UPDATE secrets SET mint_lease = 'dead', mint_after = now() + '0.5 s'")
    assert await renew(vault) == "" and [await token(vault)] == server.tokens


async def test_a_value_given_meanwhile_is_not_overwritten(vault, server, held_up):
    await store(vault, server)
    renewing = asyncio.create_task(renew(vault))
    await held_up.asked()
    await vault.RotateSecret(name="TOKEN", value=server.secret("oauth-refresh")[0])
    held_up.go()
    await renewing
    assert await token(vault) == ""
    assert await renew(vault) == "" and await token(vault) == server.tokens[1]


async def test_a_new_refresh_token_is_kept_though_the_answer_is_useless(vault, server, monkeypatch):
    monkeypatch.setattr(minter, "PAUSE_SECONDS", 0)
    await store(vault, server)
    server.tamper = lambda _, good: replace(good, body=good.body.replace(b"access_", b"other_"))
    assert "no usable token" in await renew(vault)
    server.tamper = lambda _, good: good
    assert await renew(vault) == "" and not server.reused
    assert (await vault.GetSecret(name="TOKEN")).secret.mint_error == ""


async def test_a_token_that_still_works_is_kept_through_a_failure(vault, server, later):
    await store(vault, server, "oauth-client")
    await renew(vault)
    server.tamper = lambda *_: Response(status=503)
    later(3400)
    assert await renew(vault) == "" and await token(vault) == server.tokens[0]
    later(200)
    assert "503" in await renew(vault)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda s: Response(status=307, headers={"Location": f"{s.origin}/token"}), "redirects"),
        (lambda s: Response(b" " * (1 << 20)), "256 KiB"),
        (lambda s: Response(json.dumps({"error": s.client_secret}).encode(), 400), "answered 400."),
        (lambda s: Response(json.dumps({"access_token": s.client_secret}).encode()), "lasting"),
        (lambda s: Response(b'{"access_token": "12345678\\r\\nHost: evil"}'), "no usable"),
    ],
)
async def test_a_bad_answer_is_recorded_and_not_asked_for_again(
    vault, other, server, monkeypatch, answer, words
):
    monkeypatch.setattr(minter, "PAUSE_SECONDS", 600)
    await store(vault, server, "oauth-client")
    server.tamper = lambda *_: answer(server)
    error = await renew(vault)
    assert words in error and server.client_secret not in error and await token(vault) == ""
    assert await renew(other) == error and len(server.requests) == 1
    assert (await vault.GetSecret(name="TOKEN")).secret.mint_error == error
    (record,) = (each for each in await vault.records() if each.action == "secret.mint")
    assert (record.outcome, record.reason) == (AUDIT_OUTCOME_FAILED, error)


@pytest.mark.parametrize(
    ("without", "words"), [("allow_private", "not public"), ("upstream_ca", "not trusted")]
)
async def test_the_server_is_vetted(replicas, network, server, without, words):
    del network[without]
    async with replicas.start("a", netgw=network) as vault:
        await store(vault, server)
        assert words in await renew(vault) and not server.requests


async def test_a_token_url_written_into_the_database_gets_nothing(replicas, vault, server):
    await store(vault, server)
    binding = (await vault.GetSecret(name="TOKEN")).secret.binding
    binding.options["token_url"] += "?elsewhere"
    await replicas.sql("UPDATE secrets SET binding = $1", binding.SerializeToString())
    with refused(Reason.INTERNAL, "altered"):
        await renew(vault)
    assert not server.requests


async def test_a_scope_below_is_not_shown_the_options(vault, server):
    await store(vault, server)
    await vault.ShareSecret(name="TOKEN", shared=True)
    binding = (await vault.admin_of("acme").GetSecret(name="TOKEN")).secret.binding
    assert binding.kind == "oauth-refresh" and not binding.options
