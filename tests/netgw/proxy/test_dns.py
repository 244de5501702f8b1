"""SRV and TXT through a real gateway."""

import sys

import dns.flags
import dns.query
import dns.rcode
import pytest
from pymongo import MongoClient

from caisson_bench.harness.processes import serving
from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.conda import conda_bin
from tests.support.guest_programs import run_in
from tests.support.testbed import addresses

MEMBER, PORT = "shard-0.db.test", 27017
CLIENT = """
import pymongo, sys
with pymongo.MongoClient("mongodb+srv://cluster.db.test", tlsCAFile=sys.argv[1]) as client:
    client.shop.orders.insert_one({"total": 7})
    print(client.shop.orders.find_one()["total"], client.options.replica_set_name, *client.primary)
"""


def texts(reply):
    return sorted(record.to_text() for rrset in reply.answer for record in rrset)


def test_only_the_name_and_the_type_go_out(rig, guest):
    box = guest("api.test")
    rig.internet.resolver.publish("api.test", "TXT", '"a=1" "b=2"', '"c"')
    rig.internet.resolver.publish("_ldap._tcp.api.test", "SRV", "1 2 389 ldap.api.test.")
    reply = box.query("aPi.TeSt", "TXT")
    assert texts(reply) == ['"a=1" "b=2"', '"c"']
    assert reply.answer[0].name.to_text() == "aPi.TeSt."
    assert texts(box.query("_ldap._tcp.api.test", "SRV")) == ["1 2 389 ldap.api.test."]
    rig.internet.settle()
    assert not any(b"aPi" in packet for packet in rig.internet.ledger.received(addresses.RESOLVER))
    (record,) = box.recorded(method="SRV")
    assert (record.host, record.rule) == ("_ldap._tcp.api.test", "api.test")
    # A record allows nothing.
    assert box.query("ldap.api.test").rcode() == dns.rcode.NXDOMAIN


def test_a_long_answer_comes_over_tcp(rig, guest):
    box = guest("notes.test")
    records = [f'"{letter * 200}"' for letter in "abcdef"]
    rig.internet.resolver.publish("notes.test", "TXT", *records)
    assert box.query("notes.test", "TXT").flags & dns.flags.TC
    assert texts(box.query("notes.test", "TXT", send=dns.query.tcp)) == records


def test_the_audit_log_says_why_an_answer_is_empty(rig, guest):
    rig.internet.resolver.publish("kept.wild.test", "TXT", '"here"')
    box = guest("*.wild.test")
    before = rig.internet.resolver.lookups["wild.test", "TXT"]
    reply = box.query("kept.wild.test", "TXT")
    assert (reply.rcode(), reply.answer) == (dns.rcode.NOERROR, [])
    assert rig.internet.resolver.lookups["wild.test", "TXT"] == before
    assert "spells out" in box.recorded(outcome=audit.AUDIT_OUTCOME_DENIED)[0].reason
    box.set_policy("*")
    assert texts(box.query("kept.wild.test", "TXT")) == ['"here"']


def test_a_flood_of_lookups_is_capped(guest):
    box, neighbour = guest("docs.test"), guest("docs.test")
    codes = (box.query("docs.test", "TXT").rcode() for _ in range(2000))
    assert dns.rcode.SERVFAIL in codes
    box.recorded(rule="lookup-cap")
    assert box.resolve("docs.test") and neighbour.query("docs.test", "TXT").rcode() == 0


@pytest.fixture
def replica_set(rig, tmp_path, needs_download):
    """One member, which has a name of its own and TLS, as Atlas's have."""
    internet = rig.internet
    certificate = internet.web.authority.issue([MEMBER])
    log, at = tmp_path / "mongod.log", f"{addresses.DATABASE}:{PORT}"
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{addresses.DATABASE} {MEMBER}\n")
    script = f"""
        mount --bind {tmp_path}/hosts /etc/hosts
        exec {conda_bin("mongodb=8.3.7")}/mongod --dbpath {tmp_path} --replSet shop \
            --bind_ip {addresses.DATABASE} --port {PORT} --nounixsocket --tlsMode preferTLS \
            --tlsCertificateKeyFile {certificate} --tlsCAFile {internet.web.authority.root} \
            --tlsAllowConnectionsWithoutCertificates"""
    command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", script]
    internet.resolver.publish("_mongodb._tcp.cluster.db.test", "SRV", f"0 0 {PORT} {MEMBER}.")
    internet.resolver.publish("cluster.db.test", "TXT", '"replicaSet=shop"')

    def ready():
        return "Waiting for connections" in log.read_text()

    with serving(internet.hosts, command, log=log, ready=ready):
        with internet.worker.entered(), MongoClient(at, directConnection=True) as admin:
            members = [{"_id": 0, "host": f"{MEMBER}:{PORT}"}]
            admin.admin.command("replSetInitiate", {"_id": "shop", "members": members})
        yield


def test_pymongo_finds_a_replica_set_by_its_srv_address(rig, guest, replica_set, tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    command = f"{sys.executable} client.py {rig.internet.web.authority.root}"
    for rules in (
        ["*"],
        [f"tcp://*.db.test:{PORT}"],
        ["cluster.db.test", f"tcp://{MEMBER}:{PORT}"],
    ):
        assert run_in(guest(*rules), tmp_path, command) == f"7 shop {MEMBER} {PORT}\n"
    refused = run_in(guest(f"tcp://{MEMBER}:{PORT}"), tmp_path, command, check=False)
    assert "_mongodb._tcp.cluster.db.test" in refused
