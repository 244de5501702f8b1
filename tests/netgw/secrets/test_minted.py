"""A guest uses tokens that the vault mints, and sees none of them."""

import json
import time

import pytest
from google.auth.transport.urllib3 import AuthorizedHttp
from google.oauth2.credentials import Credentials

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support import squid as proxies
from tests.support.size import only_full
from tests.support.testbed import addresses
from tests.support.testbed.ledger import eventually
from tests.support.testbed.messages import Response
from tests.support.testbed.token_server import token_host


@pytest.fixture
def server(rig):
    with token_host(rig.internet) as running:
        yield running


@pytest.fixture
def minting(server, holding):
    def make(kind, *allow, **options):
        value, options = server.secret(kind, **options)
        return holding("shop.test", *allow, value=value, kind=kind, options=options)

    return make


def call(box, web, path="/echo"):
    """The response, and the token that the host was last sent."""
    bearer = {"Authorization": f"Bearer {box.placeholder}"}
    response = web.request("GET", f"https://shop.test{path}?key={box.id}", headers=bearer)
    arrived = box.rig.internet.ledger.marked(box.id)
    return response, arrived and arrived[-1].header("authorization").removeprefix("Bearer ")


@pytest.mark.parametrize("kind", ["oauth-client", "oauth-refresh", "github-app", "google"])
def test_a_token_is_minted_at_its_first_use_and_then_kept(rig, server, minting, web, kind):
    box = minting(kind)
    web.request("GET", "https://shop.test/")
    assert not server.requests
    for _ in range(3):
        response, token = call(box, web)
        assert [token] == server.tokens and response.data.decode() == f"Bearer {box.placeholder}"
    assert len(box.records(secrets=["TOKEN"], host="shop.test")) == 3
    logs = str(box.records()) + rig.netgw.log.read_text() + rig.vault.log.read_text()
    assert not any(each in logs for each in server.lasting + server.tokens)


def test_a_token_is_renewed_and_a_newcomer_sees_neither(server, minting, holding, web):
    server.lifetime = 2
    box = minting("oauth-refresh")
    first = call(box, web, "/keep")[1]
    server.lifetime = 3600
    assert eventually(lambda: call(box, web)[1] != first)
    assert len(server.tokens) == 2 and not server.reused
    newcomer = holding("shop.test", scope=box.scope)
    kept = newcomer.curl(f"https://shop.test/kept?key={box.id}").decode()
    assert kept == f"Bearer {newcomer.placeholder}_previous"


@only_full
def test_a_token_that_a_host_refuses_is_replaced_once_it_is_a_minute_old(server, holding, web):
    value, options = server.secret("oauth-client")
    box = holding(server.origin, value=value, kind="oauth-client", options=options)
    server.tamper = lambda asked, usual: usual if asked.target == "/token" else Response(status=401)
    bearer = {"Authorization": f"Bearer {box.placeholder}"}

    def second_token():
        assert web.request("GET", f"{server.origin}/api", headers=bearer).status == 401
        return len(server.tokens) > 1

    assert eventually(second_token, 120)
    assert server.requests[-1].header("authorization") == f"Bearer {server.tokens[1]}"


def test_a_failure_says_why_and_sends_nothing(server, minting, web):
    box = minting("oauth-client", client_id="unknown")
    response, token = call(box, web)
    assert (response.status, token) == (502, []) and b"401 (invalid_client)" in response.data
    assert server.client_secret.encode() not in response.data
    assert box.recorded(outcome=audit.AUDIT_OUTCOME_FAILED)[0].secrets == ["TOKEN"]
    assert box.rig.vault.GetSecret(name="TOKEN", scope=box.scope).secret.uses == 0


@pytest.mark.parametrize("kind", ["google", "oauth-refresh"])
def test_a_library_that_exchanges_the_placeholder_gets_it_back(server, minting, web, kind):
    box = minting(kind, server.origin)
    fields = dict.fromkeys(["client_id", "client_secret", "refresh_token"], box.placeholder)
    credentials = Credentials(None, token_uri=f"{server.origin}/token", **fields)
    response = AuthorizedHttp(credentials, web).request("GET", f"https://shop.test/{box.id}")
    (arrived,) = box.rig.internet.ledger.marked(box.id)
    assert response.status == 200 and credentials.token == box.placeholder
    assert [arrived.header("authorization")] == [f"Bearer {token}" for token in server.tokens]
    assert len(server.requests) == 1
    # With no placeholder, it is a request like any other.
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    passed = web.request("POST", f"{server.origin}/token", b"grant_type=x", headers=form)
    assert json.loads(passed.data)["error"] == "invalid_client"
    assert server.requests[-1].body == b"grant_type=x"


@pytest.mark.parametrize(
    "address", [addresses.INTRANET, addresses.INTRANET_NAT64, addresses.WORKER, "127.0.0.1"]
)
def test_the_vault_does_not_call_a_special_address(rig, minting, web, address):
    name = f"{time.monotonic_ns()}.wild.test"
    rig.internet.resolver.point(name, [addresses.API, address])
    box = minting("oauth-client", token_url=f"https://{name}/{name}")
    assert b"not public" in call(box, web)[0].data
    assert not rig.internet.ledger.saw(name, at=address) and not rig.internet.ledger.marked(name)


def test_the_vault_goes_through_the_operator_s_proxy(rig, minting, web):
    with proxies.running_squid(rig.internet.hosts) as squid:
        url = proxies.url(proxies.BY_DOMAIN, proxies.PASSWORD)
        try:
            with rig.vault.killed(CAISSON_NETGW_UPSTREAM_PROXY=url):
                pass
            rig.internet.pages.publish("/mint", b'{"access_token": "by-the-proxy"}', "text/plain")
            box = minting("oauth-client", token_url="https://api.test/mint")
            assert eventually(lambda: call(box, web)[1]) == "by-the-proxy"
            assert eventually(lambda: squid.asked("api.test:443"))
        finally:
            with rig.vault.killed():
                pass
            assert eventually(lambda: call(box, web)[0].status == 200)
