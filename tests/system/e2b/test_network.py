"""E2B's network options, judged by what the test hosts received."""

import uuid

import pytest

from tests.support.e2b_clients.running import scenario
from tests.support.size import size
from tests.support.testbed import addresses

API, CDN = addresses.API, addresses.CDN
URLS = ["https://api.test/", "https://shop.test/", f"http://{API}/", f"http://{CDN}/"]
EVERYTHING = "0.0.0.0/0"


async def reached(box):
    """Whether each of URLS answers. An open policy passes TLS on, with the test hosts' root."""
    script = "; ".join(f"curl -kfso /dev/null {url} && printf y || printf n" for url in URLS)
    return (await box.commands.run(script)).stdout


@pytest.mark.clients("new-async", *size(usual=[], full=["old-sync"]))
@scenario
async def test_it_is_open_by_default_and_allow_wins(e2b):
    for options, expected in [
        ({}, "yyyy"),
        ({"allow_internet_access": False}, "nnnn"),
        ({"network": {"deny_out": [EVERYTHING], "allow_out": ["api.test", CDN]}}, "ynny"),
        ({"network": {"deny_out": [API, CDN], "allow_out": ["shop.test", API]}}, "yyyn"),
    ]:
        async with await e2b.Sandbox.create(**options) as box:
            assert await reached(box) == expected, options


@pytest.mark.clients("new-sync")
@scenario
async def test_an_update_replaces_the_policy(e2b):
    async with await e2b.Sandbox.create(allow_internet_access=False) as box:
        await box.update_network({"deny_out": [CDN]})
        assert await reached(box) == "ynyn"
        assert (await box.get_info()).network["deny_out"] == [CDN]
        await box.update_network({})
        assert await reached(box) == "yyyy"


@pytest.mark.clients("new-async")
def test_the_scopes_ceiling_binds(client, http):
    ceiling = {"ceiling": {"allow": [{"host": "api.test"}]}, "scope": "capped"}
    http.post("/v1/scopes/create", json={"scope": "capped"}).raise_for_status()
    http.post("/v1/scopes", json=ceiling).raise_for_status()
    key = http.post("/v1/keys", json={"name": "e2b", "scope": "capped"}).json()["token"]

    async def use(e2b, key):
        async with await e2b.Sandbox.create(api_key=key) as box:
            assert await reached(box) == "ynnn"
        with pytest.raises(e2b.SandboxException, match="allows more than the ceiling"):
            await e2b.Sandbox.create(api_key=key, network={"allow_out": ["shop.test"]})

    client.run(use, key)


@pytest.mark.clients("new-sync")
def test_headers_are_set_outside_the_guest(client, product, http):
    first, second, mark = (uuid.uuid4().hex for _ in range(3))

    async def use(e2b, first, second, mark):
        def rules(token):
            headers = {"Authorization": f"Bearer {token}", "X-Version": "1"}
            return {"rules": {"api.test": [{"transform": {"headers": headers}}]}}

        async def echo(box, step, site="https://api.test", of="authorization"):
            url = f"{site}/echo?of={of}&{mark}={step}"
            return (await box.commands.run(f"curl -kfsS -H 'Authorization: own' '{url}'")).stdout

        async with await e2b.Sandbox.create(network=rules(first)) as box:
            assert (await echo(box, "bound")).startswith("Bearer caisson_placeholder_")
            assert await echo(box, "version", of="x-version") == "1"
            assert await echo(box, "other", "https://docs.test") == "own"
            assert await echo(box, "plain", "http://api.test") == "own"
            assert "placeholder" not in (await box.commands.run("env")).stdout
            await box.pause()
            await box.connect()
            (fork,) = await box.fork()
            await box.update_network(rules(second))
            await echo(box, "updated")
            await echo(fork, "fork")
            await fork.kill()
            await box.update_network({})
            assert await echo(box, "cleared") == "own"
            return repr(await box.get_info())

    info = client.run(use, first, second, mark)
    got = {r.query[mark]: r.header("authorization") for r in product.internet.ledger.marked(mark)}
    assert got == {
        **dict.fromkeys(("bound", "version", "fork"), f"Bearer {first}"),
        **dict.fromkeys(("other", "plain", "cleared"), "own"),
        "updated": f"Bearer {second}",
    }
    logs = "".join(map(product.installation.log, ("api", "scheduler", "vault", "netgw")))
    assert first not in info + logs + http.get("/v1/audit").raise_for_status().text
    assert "headers." not in http.get("/v1/secrets").raise_for_status().text


def rule(host, **headers):
    return {"rules": {host: [{"transform": {"headers": headers}}]}}


@pytest.mark.parametrize(
    ("network", "named"),
    [
        ({"egressProxy": {"address": "proxy.test:1080"}}, "egressProxy"),
        ({"dnsServers": [API]}, "dnsServers"),
        ({"httpsPorts": [8443]}, "httpsPorts"),
        ({"exposeLocalhostPorts": False}, "exposeLocalhostPorts"),
        ({"denyOut": ["api.test"]}, "denyOut"),
        (rule("api.test", A="${e2b.secrets.TOKEN}"), "e2b.secrets"),
        (rule("api.test", Host="docs.test"), "steers"),
        (rule("api.test", A="a\r\nB: b"), "line break"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(http, network, named):
    refusal = http.post("/v2/sandboxes", json={"network": network})
    assert refusal.status_code == 400 and named in refusal.json()["message"]


@pytest.mark.clients("new-sync", *size(usual=[], full=["old-async"]))
def test_a_port_is_private_unless_made_public(client, http):
    async def serve(e2b, **network):
        box = await e2b.Sandbox.create(network=network)
        await box.commands.run("python3 -m http.server", background=True)
        await box.commands.run("until curl -so /dev/null localhost:8000; do sleep 0.2; done")
        return box.sandbox_id, box.get_host(8000), box.traffic_access_token

    for network, unasked in (({}, 403), ({"allow_public_traffic": True}, 200)):
        sandbox_id, host, token = client.run(serve, **network)
        assert host == f"8000-{sandbox_id}.localhost:{http.base_url.port}"
        assert http.get("/", headers={"host": host}).status_code == unasked
        routed = {"e2b-sandbox-id": sandbox_id, "e2b-sandbox-port": "8000"}
        listing = http.get("/", headers=routed | {"e2b-traffic-access-token": token})
        assert "Directory listing" in listing.text
        http.delete(f"/sandboxes/{sandbox_id}").raise_for_status()
