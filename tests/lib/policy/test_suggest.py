from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import Egress, normalise_policy, parse_host
from caisson_lib.policy.suggest import MAX_RULES, Traffic
from caisson_lib.rpc.validation import validate
from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.api.v1.policy_pb2 import Policy
from tests.support.policies import METHODS, NAMES, PORTS, policy, rule

ALLOWED, DENIED = audit.AUDIT_OUTCOME_ALLOWED, audit.AUDIT_OUTCOME_DENIED


def dns(host, outcome=DENIED):
    return audit.AuditRecord(kind=audit.AUDIT_KIND_DNS, outcome=outcome, host=host)


def connection(host, port, protocol="", outcome=DENIED):
    return audit.AuditRecord(
        kind=audit.AUDIT_KIND_CONNECTION, outcome=outcome, host=host, port=port, protocol=protocol
    )


def request(host, path, method="GET", port=443, protocol="https", outcome=ALLOWED):
    record = connection(host, port, protocol, outcome)
    record.kind, record.method, record.path = audit.AUDIT_KIND_REQUEST, method, path
    return record


def suggest(*records, **options):
    traffic = Traffic()
    for record in records:
        traffic.add(record)
    return traffic.suggest(**options)


def test_a_closed_sandbox_gets_the_names_that_it_looked_up():
    found = suggest(dns("a.test"), dns("a.test"), dns("1.2.0.192.in-addr.arpa"), dns("not a name"))
    assert found.policy == policy("a.test")
    assert "Refused in this run" in found.notes[0] and "a.test" in found.notes[0]


def test_requests_give_methods_and_paths():
    records = [
        dns("a.test", ALLOWED),
        request("a.test", "/acme/app.git/info/refs"),
        request("a.test", "/acme/app.git/git-upload-pack", "POST", outcome=DENIED),
        *(request("b.test", f"/simple/package-{number}/") for number in range(30)),
    ]
    assert suggest(*records).policy == policy(
        rule("a.test", ["GET"], ["/acme/app.git/info/refs"]),
        rule("a.test", ["POST"], ["/acme/app.git/git-upload-pack"]),
        rule("b.test", ["GET"], ["/simple"]),
    )
    assert suggest(*records, hosts_only=True).policy == policy("a.test", "b.test")


def test_connections_give_ports_and_evasions_give_nothing():
    found = suggest(
        dns("db.test", ALLOWED),
        connection("db.test", 5432),
        connection("192.0.2.1", 22),
        connection("a.test", 8443, "tls", ALLOWED),
        request("fronted.test", "/", outcome=audit.AUDIT_OUTCOME_BLOCKED),
    )
    assert found.policy == policy("a.test:8443", "tcp://192.0.2.1:22", "tcp://db.test:5432")


def test_a_flood_of_names_still_gives_a_valid_policy_and_says_so():
    found = suggest(*(dns(f"{number}.a.test") for number in range(3000)))
    validate(found.policy)
    assert len(found.policy.allow) == MAX_RULES and "not counted" in found.notes[-1]


segments = st.sampled_from(["a", "b", "c", "A", "%20", "*", "..", "", "x%2Fy", "caf\xc3\xa9"])
requests = st.builds(
    request,
    st.sampled_from(NAMES[:2]),
    st.lists(segments, max_size=3).map(lambda parts: "/" + "/".join(parts)),
    st.sampled_from([*METHODS, "get"]),
    st.sampled_from(PORTS),
    st.sampled_from(["https", "http"]),
    st.sampled_from([ALLOWED, DENIED]),
)


def lets_through(document, records):
    egress = Egress(document)
    return all(
        egress.request(parse_host(r.host), r.port, r.protocol == "https", r.method, r.path).allowed
        for r in records
    )


@given(st.lists(requests, max_size=40))
def test_the_suggestion_lets_the_job_through(records):
    found = suggest(*records).policy
    assert normalise_policy(found) == found
    assert lets_through(found, records)


@given(st.lists(requests, max_size=20))
def test_no_rule_of_the_suggestion_can_be_spared(records):
    for record in records:
        record.port = 8443
    found = list(suggest(*records).policy.allow)
    for index in range(len(found)):
        assert not lets_through(Policy(allow=found[:index] + found[index + 1 :]), records)
