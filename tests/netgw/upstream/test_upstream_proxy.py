"""The gateway and image pulls behind a real Squid."""

import asyncio
import base64
import socket
from contextlib import closing
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import dns.message
import dns.rcode
import dns.rrset
import grpc
import pytest

from caisson_lib.policy.addresses import PUBLIC_NAME
from caisson_lib.rpc.vetted_https import Dialer, connection_pool
from caisson_lib.settings.netgw import NetgwSettings
from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_vmm.builds.confined.process import Confined
from caisson_vmm.builds.oci.reference import Reference
from caisson_vmm.builds.oci.remote_endpoint import RemoteEndpoint
from caisson_vmm.builds.oci.repository import Repository
from caisson_vmm.images.downloads import Downloads
from caisson_vmm.model.errors import BuildError
from tests.support import squid as proxies
from tests.support.gateway import receive, remainder
from tests.support.testbed import addresses
from tests.support.testbed.ledger import eventually
from tests.support.testbed.listening import Listening

TOKEN = base64.b64encode(f"{proxies.USER}:{proxies.PASSWORD}".encode()).decode()
INNER_DNS_PORT = 5353


def inner_dns(wire):
    """A company's own name server, which knows nothing of the internet."""
    query = dns.message.from_wire(wire)
    response, (question,) = dns.message.make_response(query), query.question
    name = question.name.to_text(omit_final_dot=True)
    if name == "silent.wild.test":
        return None
    if name != "wiki.wild.test":
        response.set_rcode(dns.rcode.NXDOMAIN)
    elif question.rdtype.name == "A":
        response.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", "A", addresses.INTRANET))
    return response.to_wire()


@pytest.fixture(scope="module")
def squid(rig):
    rig.internet.resolver.point(PUBLIC_NAME.text, [addresses.RESOLVER])
    with proxies.running_squid(rig.internet.hosts) as running, Listening() as listening:
        with rig.internet.hosts.entered():
            listening.udp(addresses.RESOLVER, INNER_DNS_PORT, inner_dns)
        yield running
    with rig.netgw.killed():
        pass


@pytest.fixture(scope="module")
def behind(rig, squid):
    """Restarts netgw behind a proxy, unless it is there already, and gives the proxy's URL."""
    current = {}

    def move(port, password=None, *, public_dns=True):
        env = {"CAISSON_NETGW_UPSTREAM_PROXY": proxies.url(port, password)}
        if not public_dns:
            env["CAISSON_NETGW_RESOLVERS"] = str([f"{addresses.RESOLVER}:{INNER_DNS_PORT}"])
        if env != current:
            with rig.netgw.killed(**env):
                current.clear()
                current.update(env)
        return proxies.url(port, password)

    return move


def ask(connection, host, target="/", *fields, method="GET"):
    head = [f"{method} {target} HTTP/1.1", f"Host: {host}", "Connection: close", *fields]
    with connection:
        connection.sendall("\r\n".join([*head, "", ""]).encode())
        return remainder(connection).decode()


def http(box, host, *rest, port=80, **options):
    return ask(box.connect(host, port), f"{host}:{port}", *rest, **options)


def https(box, host, *rest):
    return ask(box.tls(host), host, *rest)


def ask_squid(rig, port, *request, **options):
    """As a gateway with no guards would."""
    with rig.internet.worker.entered():
        connection = socket.create_connection((proxies.ADDRESS, port), 60)
    return ask(connection, *request, **options)


def pulling(rig, proxy, work):
    """Runs `work(settings, resolve)` where a pull would run."""

    async def resolve(host, *, for_proxy=False):
        return rig.netgw.ResolveHost(host=host, for_proxy=for_proxy).addresses

    async def run():
        root = rig.internet.web.authority.root
        settings = NetgwSettings(upstream_proxy=proxy, upstream_ca=root)
        return await work(settings, resolve)

    with rig.internet.worker.entered():
        return asyncio.run(run())


def pull(rig, proxy, host):
    async def get(*network):
        async with connection_pool(*network) as pool:
            return (await pool.request("GET", f"https://{host}/")).content

    return pulling(rig, proxy, get)


def test_stock_squid_carries_https_to_the_vetted_address(rig, squid, behind, guest):
    proxy = behind(proxies.STOCK)
    assert "hello from shop.test" in https(guest("shop.test"), "shop.test")
    assert pull(rig, proxy, "shop.test") == b"hello from shop.test"
    assert eventually(lambda: len(squid.asked(f"200 CONNECT {addresses.CDN}:443")) == 2)
    assert not squid.asked("shop.test")


def test_stock_squid_forwards_plain_http(rig, squid, behind, guest, tmp_path):
    behind(proxies.STOCK)
    box = guest("docs.test")

    def curl(path, *options):
        return box.curl(f"http://docs.test{path}", *options, port=80)

    assert curl("/one", "http://docs.test/two") == b"hello from docs.test" * 2
    assert curl("/h2c", "--http2-prior-knowledge") == b"hello from docs.test"
    assert len(curl("/large?mebibytes=3")) == 3 << 20
    (tmp_path / "body").write_bytes(b"x" * 300_000)
    for path, options in {"/sized": [], "/chunked": ["-H", "Transfer-Encoding: chunked"]}.items():
        curl(path, "--data-binary", f"@{tmp_path}/body", *options)
        assert rig.internet.ledger.marked(path)[-1].body == b"x" * 300_000
    assert eventually(lambda: squid.asked("200 GET http://docs.test/two"))
    # The denial of a tunnel is remembered.
    assert squid.asked("CONNECT docs.test") == ["403 CONNECT docs.test:80"]


def test_a_port_that_the_proxy_denies_is_reported(behind, guest):
    behind(proxies.STOCK)
    box = guest("tcp://db.test:5432", "api.test:8443", "api.test")
    assert remainder(box.connect("db.test", 5432)) == b""
    (record,) = box.recorded(outcome=audit.AUDIT_OUTCOME_FAILED)
    assert "proxy answered 403 for db.test:5432. Its own rules" in record.reason
    reply = ask(box.tls("api.test", 8443), "api.test:8443")
    assert reply.startswith("HTTP/1.1 502 ") and "403 for api.test:8443" in reply
    assert "Use wss://" in http(box, "api.test", "/", "Upgrade: websocket")


def test_a_name_is_not_handed_over_unless_all_its_addresses_pass(rig, squid, behind, guest):
    behind(proxies.STOCK)
    point = rig.internet.resolver.point
    point("mixed.wild.test", [addresses.API] * 3 + [addresses.INTRANET_V6])
    point("denied.wild.test", [addresses.API, addresses.FORBIDDEN])
    # This one answers the worker with nothing, and would then answer the proxy.
    point("shy.wild.test", [], [addresses.INTRANET])
    box = guest("*.wild.test", "0.0.0.0/0", deny=[f"{addresses.FORBIDDEN}/32"])
    assert "allow_private" in http(box, "mixed.wild.test")
    assert "Denied by the rule" in http(box, "denied.wild.test")
    assert "has no address" in http(box, "shy.wild.test")
    for literal in (addresses.INTRANET, addresses.FORBIDDEN):
        assert "hello" not in ask(box.connect("", 80, literal), literal)
    box.recorded(host=addresses.INTRANET, rule="private-address")
    with pytest.raises(grpc.RpcError, match="allow_private"):
        rig.netgw.ResolveHost(host="mixed.wild.test", for_proxy=True)
    assert "hello" in http(box, "fine.wild.test")
    assert eventually(lambda: squid.asked("GET http://fine.wild.test"))
    for text in ("mixed.", "denied.", "shy.", addresses.INTRANET, addresses.FORBIDDEN):
        assert not squid.asked(text)
    assert "hello" in ask_squid(rig, proxies.STOCK, "shy.wild.test", "http://shy.wild.test/shy")
    assert rig.internet.ledger.marked("/shy")[0].address == addresses.INTRANET


def test_a_guest_cannot_steer_the_proxy(rig, behind, guest):
    behind(proxies.STOCK)
    box, ledger = guest("api.test"), rig.internet.ledger
    assert " 403 " in http(box, "api.test", "http://forbidden.test/steered")
    assert " 400 " in http(box, "api.test", "@forbidden.test/steered")
    assert " 403 " in ask(box.connect("api.test", 80), "forbidden.test", "/steered")
    assert " 403 " in http(box, "api.test", "forbidden.test:443", method="CONNECT")
    for target in ("//forbidden.test/steered", "/@forbidden.test/steered"):
        assert "hello from api.test" in http(box, "api.test", target)
    with box.connect("api.test", 80) as kept:
        kept.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
        receive(kept, b"hello from api.test")
        assert " 403 " in ask(kept, "forbidden.test", "/steered")
    assert {request.address for request in ledger.marked("/steered")} == {addresses.API}
    ask_squid(rig, proxies.STOCK, "api.test", "http://forbidden.test/steered")
    assert ledger.marked("/steered")[-1].address == addresses.FORBIDDEN


def test_a_proxy_that_allows_by_domain_and_wants_a_login(rig, squid, behind, guest):
    proxy = behind(proxies.BY_DOMAIN, proxies.PASSWORD)
    box, ledger = guest("api.test", "rival.test", secret="api.test"), rig.internet.ledger
    bearer = f"Authorization: Bearer {box.placeholder}"
    assert "hello" in https(box, "api.test", "/by-name", bearer)
    assert box.value in ledger.marked("/by-name")[0].text
    assert "hello" in http(box, "api.test", "/in-clear", bearer, "Proxy-Authorization: Basic eDp5")
    assert box.value not in ledger.marked("/in-clear")[0].text
    assert not ledger.marked(TOKEN) and not ledger.marked("eDp5")
    assert pull(rig, proxy, "api.test") == b"hello from api.test"

    for reply in (https(box, "rival.test"), http(box, "rival.test")):
        assert reply.startswith("HTTP/1.1 502 ") and "proxy answered 403 for rival.test" in reply
    reference = Reference("rival.test", "app", "latest")

    async def resolve(*network):
        with (
            TemporaryDirectory() as folder,
            closing(Confined("registries", folder, [""])) as process,
        ):
            endpoint = RemoteEndpoint(process, Dialer(*network), "rival.test", "app")
            return await Repository("app", [endpoint], print).resolve(reference)

    with pytest.raises(BuildError, match=r"proxy answered 403 for rival\.test:443"):
        pulling(rig, proxy, resolve)


def test_the_workers_own_downloads_use_the_proxy(rig, squid, monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    proxy = proxies.url(proxies.BY_DOMAIN, proxies.PASSWORD)
    downloads = Downloads(proxy, rig.internet.web.authority.root)
    address = "https://api.test/redirect?to=https://release.wild.test/"

    async def download():
        async with downloads.client(address, 60) as client:
            return (await client.get(address)).text

    with rig.internet.worker.entered():
        assert asyncio.run(download()) == "hello from release.wild.test"


@pytest.mark.parametrize("port", [proxies.BY_DOMAIN, proxies.UNMARKED])
def test_a_guest_never_sees_the_login(rig, behind, guest, port):
    behind(port, proxies.PASSWORD)
    box = guest("api.test", "api.test:8081", "rival.test")
    login = f"Proxy-Authorization: Basic {TOKEN}"
    replies = [
        http(box, "api.test", "/", "Max-Forwards: 0", method="TRACE"),
        http(box, "api.test", "/", "Max-Forwards: 0", method="trace"),
        http(box, "api.test", "/echo?of=proxy-authorization", "Connection: proxy-authorization"),
        http(box, "api.test", "/", "Expect: the-unexpected"),
        http(box, "api.test", port=8081),
        http(box, "rival.test"),
    ]
    for reply in replies:
        assert TOKEN not in unquote(reply) and "<html" not in reply
    assert [reply.split()[1] for reply in replies[:3]] == ["403", "403", "200"]
    marked = port == proxies.BY_DOMAIN
    assert ("could not connect to the host" if marked else "was withheld") in replies[4]
    # Older Squids quote the whole request in this page, and newer ones all but the login.
    page = ask_squid(rig, port, "api.test:8081", "http://api.test:8081/", login)
    assert "<html" in page and "Proxy-Authorization" in unquote(page)


def test_a_wrong_login_is_named_and_tried_once(squid, behind, guest):
    behind(proxies.BY_DOMAIN, "mistyped")
    reply = https(guest("api.test"), "api.test")
    assert (
        reply.startswith("HTTP/1.1 502 ") and "refused the login in netgw.upstream_proxy" in reply
    )
    assert eventually(lambda: squid.asked("407 ")) == [f"407 CONNECT {addresses.API}:443"]


def test_a_worker_with_no_public_dns_leaves_public_names_to_the_proxy(rig, squid, behind, guest):
    proxy = behind(proxies.STOCK, public_dns=False)
    box = guest("*.wild.test", "nowhere.test")
    assert "hello" in https(box, "far.wild.test") and "hello" in http(box, "far.wild.test")
    assert "hello" in https(box, "silent.wild.test")
    unanswered = guest("*").query("silent.wild.test", "TXT")
    assert (unanswered.rcode(), unanswered.answer) == (0, [])
    assert pull(rig, proxy, "far.wild.test") == b"hello from far.wild.test"
    assert "The upstream proxy answered 50" in http(box, "nowhere.test")
    https(box, "pinned.wild.test", "/pinned-behind")
    assert rig.internet.ledger.marked("/pinned-behind")[0].address == addresses.CDN


def test_a_worker_with_no_public_dns_still_vets_what_it_can(rig, squid, behind, guest):
    behind(proxies.STOCK, public_dns=False)
    rig.internet.resolver.point("db.internal", [addresses.INTRANET])
    box = guest("*")
    assert "allow_private" in http(box, "wiki.wild.test")
    assert "is a local name" in http(box, "db.internal")
    with pytest.raises(grpc.RpcError, match="is a local name"):
        rig.netgw.ResolveHost(host="db.internal", for_proxy=True)
    denying = guest("*", deny=[f"{addresses.FORBIDDEN}/32"])
    assert "cannot enforce" in http(denying, "notwild.test")

    with box.connect("far.wild.test", 80) as kept:
        kept.sendall(b"GET / HTTP/1.1\r\nHost: far.wild.test\r\n\r\n")
        receive(kept, b"hello from far.wild.test")
        box.set_policy("*", deny=[f"{addresses.API}/32"])
        assert remainder(kept) == b""
    assert not any(map(squid.asked, ["wiki.wild.test", "db.internal", "notwild.test"]))
    assert "hello" in ask_squid(rig, proxies.STOCK, "db.internal", "http://db.internal/")


def test_a_private_address_that_only_the_proxy_sees_is_left_to_its_rules(rig, behind, guest):
    rig.internet.resolver.point("inward.wild.test", [addresses.INTRANET])
    behind(proxies.STOCK, public_dns=False)
    assert "hello" in http(guest("*"), "inward.wild.test")
    behind(proxies.GUARDED, public_dns=False)
    box = guest("*")
    assert "proxy answered 403" in http(box, "inward.wild.test")
    assert "hello" in http(box, "far.wild.test")
