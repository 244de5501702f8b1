"""Which host a connection reaches, if any."""

import base64
import fcntl
import socket
import ssl
import struct
from ipaddress import ip_address

import dns.query
import dns.rcode
import pytest

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.gateway import receive, remainder
from tests.support.policies import policy, rule
from tests.support.testbed import addresses, frames
from tests.support.testbed.ledger import eventually
from tests.support.testbed.streams import DATABASE_GREETING


def get(connection, host, path="/"):
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
    return remainder(connection)


def test_dns_answers_allowed_names_itself(rig, guest):
    box = guest("*.wild.test", deny=["no.wild.test"])
    before = rig.internet.resolver.lookups.total()
    address = box.resolve("Yes.Wild.test")
    assert ip_address(address).is_global
    over_tcp = box.query("yes.wild.test", server=addresses.RESOLVER, send=dns.query.tcp)
    assert over_tcp.answer[0][0].address == address
    empty = box.query("yes.wild.test", "TXT")
    assert (empty.rcode(), empty.answer) == (dns.rcode.NOERROR, [])
    for name in ("no.wild.test", "api.test", "a\\.b.wild.test"):
        assert box.query(name).rcode() == dns.rcode.NXDOMAIN
    assert rig.internet.resolver.lookups.total() == before
    box.recorded(kind=audit.AUDIT_KIND_DNS, host="no.wild.test", rule="deny no.wild.test")


def test_the_name_decides_and_the_address_does_not(rig, guest):
    box = guest("api.test", "pinned.wild.test")
    assert b"hello" in get(box.tls("api.test", address=addresses.FORBIDDEN), "api.test", "/a1?q=1")
    assert b"hello" in get(box.connect("api.test", 80, addresses.FORBIDDEN), "api.test", "/a1")
    assert {request.address for request in rig.internet.ledger.marked("/a1")} == {addresses.API}
    get(box.tls("pinned.wild.test"), "pinned.wild.test", "/a2")
    assert rig.internet.ledger.marked("/a2")[0].address == addresses.CDN
    (record,) = box.recorded(protocol="https", host="api.test")
    assert (record.path, record.rule, record.scope) == ("/a1", "api.test", box.scope)
    assert record.outcome == audit.AUDIT_OUTCOME_ALLOWED and len(record.trace_id) == 32


def test_a_403_names_the_rule(guest):
    box = guest("*.wild.test", deny=["no.wild.test"])
    reply = get(box.tls("no.wild.test", address=addresses.API), "no.wild.test")
    assert reply.startswith(b"HTTP/1.1 403 ") and b"Caisson-Rule: deny no.wild.test" in reply
    assert b"Denied by the rule 'no.wild.test'" in reply
    box.tls("api.test", address=addresses.API).close()
    box.recorded(host="api.test", outcome=audit.AUDIT_OUTCOME_DENIED)
    assert len(box.records(host="no.wild.test")) == 1


def test_tls_needs_a_server_name(guest):
    box = guest("api.test")
    context = ssl.create_default_context()
    context.check_hostname = False
    with pytest.raises((ConnectionError, ssl.SSLEOFError)):
        context.wrap_socket(box.connect("api.test", 443))
    box.recorded(rule="no-sni", outcome=audit.AUDIT_OUTCOME_BLOCKED)


@pytest.mark.parametrize("name", ["untrusted.test", "expired.test", "misnamed.test"])
def test_upstream_certificates_are_verified(guest, name):
    box = guest(name)
    reply = get(box.tls(name), name)
    assert reply.startswith(b"HTTP/1.1 502 ") and b"not trusted" in reply
    box.recorded(outcome=audit.AUDIT_OUTCOME_FAILED)


@pytest.mark.parametrize(
    "address", [addresses.INTRANET, addresses.INTRANET_NAT64, addresses.WORKER, "127.0.0.1"]
)
def test_a_name_that_turns_private_is_refused(rig, guest, address):
    rig.internet.resolver.point("turn.wild.test", [addresses.API], [address])
    if ":" in address:
        rig.internet.resolver.point("turn.wild.test", [address])
    box = guest("turn.wild.test")
    if ":" not in address:
        assert b"hello" in get(box.connect("turn.wild.test", 80), "turn.wild.test")
    assert b"allow_private" in get(box.connect("turn.wild.test", 80), "turn.wild.test")
    box.recorded(rule="private-address")


def test_a_denied_range_holds_for_the_address_behind_a_name(guest):
    box = guest("api.test", deny=[f"{addresses.API}/32"])
    assert get(box.tls("api.test"), "api.test").startswith(b"HTTP/1.1 403 ")


def test_a_host_that_is_denied_by_its_range_is_not_reached_over_ipv6(rig, guest):
    rig.internet.resolver.point("both.wild.test", [addresses.API, addresses.FORBIDDEN_V6])
    rig.internet.resolver.point("six.wild.test", [addresses.FORBIDDEN_V6])
    box = guest("*.wild.test", deny=[f"{addresses.API}/32"])
    assert get(box.tls("six.wild.test"), "six.wild.test").startswith(b"HTTP/1.1 200 ")
    assert get(box.tls("both.wild.test"), "both.wild.test").startswith(b"HTTP/1.1 403 ")


@pytest.mark.parametrize("allow", ["tcp://db.test:5432", "*", f"{addresses.DATABASE}/32"])
def test_opaque_tcp_lets_the_server_speak_first_and_last(guest, allow):
    box = guest(allow)
    connection = box.connect("db.test", 5432, addresses.DATABASE if "/32" in allow else None)
    assert receive(connection, b"\n") == DATABASE_GREETING
    connection.sendall(b"\0query")
    connection.shutdown(socket.SHUT_WR)
    assert remainder(connection) == b"\0querygoodbye"
    assert len(box.recorded(protocol="tcp", outcome=audit.AUDIT_OUTCOME_ALLOWED)) == 1


def test_a_web_rule_carries_nothing_else(guest):
    box = guest("db.test:5432")
    connection = box.connect("db.test", 5432)
    connection.sendall(b"\0query")
    assert remainder(connection) == b""
    assert "tcp://db.test:5432" in box.recorded(outcome=audit.AUDIT_OUTCOME_DENIED)[0].reason


def test_everything_is_decrypted_only_where_needed(rig, guest):
    box = guest("*", deny=["rival.test", rule("docs.test", paths=["/private"])], secret="api.test")
    origin_root = rig.internet.web.authority.root
    for port in (443, 8443):
        assert b"hello" in get(box.tls("shop.test", port, root=origin_root), "shop.test")
    assert b"hello" in get(box.tls("api.test"), "api.test")
    assert b" 403 " in get(box.tls("docs.test"), "docs.test", "/private")
    assert b" 403 " in get(box.tls("rival.test", address=box.resolve("shop.test")), "rival.test")
    assert b" 403 " in get(box.connect("shop.test", 80), "rival.test")


def test_a_change_ends_what_it_forbids_and_nothing_else(rig, guest):
    port, accept = rig.scripted()
    box = guest("tcp://db.test:5432", "tcp://db.test:5433", f"api.test:{port}")
    kept, ended = (box.connect("db.test", each) for each in (5432, 5433))
    download = box.tls("api.test", port)
    download.sendall(b"GET /big HTTP/1.1\r\nHost: api.test\r\n\r\n")
    origin = accept()
    receive(origin, b"\r\n\r\n")
    for connection in (kept, ended):
        receive(connection, b"\n")
    box.set_policy("tcp://db.test:5432", rule(f"api.test:{port}", paths=["/small"]))
    assert remainder(ended) == remainder(download) == remainder(origin) == b""
    kept.sendall(b"still here\n")
    assert receive(kept, b"\n") == b"still here\n"
    rig.vault.SetScope(scope=box.scope, ceiling=policy("api.test"))
    assert remainder(kept) == b""
    assert eventually(lambda: len(box.records(outcome=audit.AUDIT_OUTCOME_DENIED)) == 3, 20)


def test_idle_time_runs_only_while_no_answer_may_be_awaited(rig, guest):
    box = guest("tcp://db.test:5432", "api.test")

    def idle():
        (found,) = (n for n in rig.netgw.ListNetworks().networks if n.sandbox_id == box.id)
        return found.idle_seconds

    assert idle() > 0
    with box.connect("db.test", 5432) as connection:
        receive(connection, b"\n")
        assert idle() == 0
    assert eventually(idle)
    with box.connect("api.test", 80) as connection:
        connection.sendall(b"GET /hello HTTP/1.1\r\nHost: api.test\r\n\r\n")
        assert receive(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        assert eventually(idle)


def test_refused_packets_are_audited(guest):
    box = guest()
    with box.namespace.entered(), open("/dev/net/tun", "r+b", 0) as tap:
        fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", b"tap0", 0x1002))
        tap.write(
            frames.ethernet(frames.ipv4(addresses.API, 17, frames.udp(addresses.API, 7, b"")))
        )
    box.recorded(kind=audit.AUDIT_KIND_DROPPED, protocol="udp", host=addresses.API, port=7)


def test_grants_and_fake_ips_outlive_netgw_and_a_proxy_gets_the_vetted_address(rig, guest):
    box = guest("api.test", "tcp://*.wild.test:5432", "tcp://db.test:5432", secret="api.test")
    held = {name: box.resolve(name) for name in ("db.test", "x.wild.test")}
    fork = guest("tcp://*.wild.test:5432", scope=box.scope)
    stranger = guest("tcp://*.wild.test:5432")
    assert receive(fork.connect("", 5432, held["x.wild.test"]), b"\n") == DATABASE_GREETING
    unknown = stranger.connect("", 5432, held["x.wild.test"])
    unknown.sendall(b"\0")
    assert remainder(unknown) == b""

    port, accept = rig.scripted(tls=False)
    with rig.netgw.killed(CAISSON_NETGW_UPSTREAM_PROXY=f"http://me:p%40ss@{addresses.API}:{port}"):
        pass
    try:
        connection = box.connect("", 5432, held["db.test"])
        head = receive(proxy := accept(), b"\r\n\r\n")
        assert head.startswith(f"CONNECT {addresses.DATABASE}:5432 HTTP/1.1\r\n".encode())
        assert b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss") in head
        proxy.sendall(b"HTTP/1.1 200 OK\r\n\r\nthrough\n")
        assert receive(connection, b"\n") == b"through\n"
    finally:
        with rig.netgw.killed():
            pass
    for address in held.values():
        assert receive(box.connect("", 5432, address), b"\n") == DATABASE_GREETING
    box.curl("https://api.test/restarted", *box.bearer)
    assert box.value in rig.internet.ledger.marked("/restarted")[0].text
