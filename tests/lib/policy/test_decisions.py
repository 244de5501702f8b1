from fnmatch import fnmatch
from ipaddress import ip_address

import pytest
from hypothesis import given, settings

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy import (
    Egress,
    Handling,
    PolicyError,
    SecretBinding,
    check_ceiling,
    parse_host,
)
from caisson_lib.policy.explain import explain
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding
from tests.support.policies import EVERY_REQUEST, policies, policy, rule, rules

A = parse_host("a.test")


def model(document, name, port, tls, method, path):
    """The table in docs/using/policy.md, word for word."""

    def covers(entry, deny):
        pattern, _, its_port = entry.host.removeprefix("tcp://").partition(":")
        usual = (port, tls) in ((443, True), (80, False))
        return (
            fnmatch(name, pattern)
            and (port == int(its_port) if its_port else deny or pattern == "*" or usual)
            and method in (entry.methods or [method])
            and any(f"{path}/".startswith(p.rstrip("/") + "/") for p in entry.paths or ["/"])
        )

    denied = any(covers(entry, True) for entry in document.deny)
    return not denied and any(covers(entry, False) for entry in document.allow)


def gets_out(egress, name, port, tls, method, path):
    """Asks as the gateway does, which reads requests only where it is told to."""
    host = parse_host(name)
    connection = egress.connection(host, port)
    if not (egress.name(host).allowed and connection.allowed):
        return False
    unread = connection.handling is not Handling.INSPECT
    return unread or egress.request(host, port, tls, method, path).allowed


@settings(max_examples=200)
@given(policies, policies | rules.map(lambda denial: policy("*", deny=[denial])))
def test_what_gets_out_is_what_both_the_policy_and_the_ceiling_allow(own, ceiling):
    alone, under = Egress(own), Egress(own, [("acme", ceiling)])
    for request in EVERY_REQUEST:
        allowed = model(own, *request)
        assert gets_out(alone, *request) == allowed
        assert gets_out(under, *request) == (allowed and model(ceiling, *request))


@settings(max_examples=200)
@given(rules, policies)
def test_a_rule_that_fits_a_ceiling_asks_for_nothing_that_it_does_not_list(entry, ceiling):
    listed = Policy(allow=ceiling.allow)
    check_ceiling(listed, [("acme", listed)])
    check_ceiling(policy(entry), [("acme", policy("*"))])
    try:
        check_ceiling(policy(entry), [("acme", ceiling)])
    except CaissonError as error:
        assert error.reason == Reason.POLICY_REFUSED
        return
    for request in EVERY_REQUEST:
        _, port, tls, *_ = request
        if (port, tls) not in ((443, False), (80, True)) and model(policy(entry), *request):
            assert model(listed, *request)


@pytest.mark.parametrize(
    ("entry", "ceiling", "fits"),
    [
        ("x.a.test", policy("*.a.test"), True),
        ("a.test", policy("*.a.test"), False),
        ("a.test:443", policy("a.test"), True),
        ("tcp://a.test:443", policy("a.test"), False),
        ("10.1.0.0/16", policy("10.0.0.0/8"), True),
        ("10.0.0.0/7", policy("10.0.0.0/8"), False),
        ("10.0.0.0/8", policy("*"), False),
        ("::/0", policy("0.0.0.0/0"), False),
        ("*", policy("*", deny=["a.test"]), True),
        ("a.test", policy("*", deny=["a.test"]), False),
        ("pypi.org", policy("pypi"), False),
        (rule("a.test", ["GET", "PUT"]), policy(rule("a.test", ["GET"]), rule("*", ["PUT"])), True),
    ],
)
def test_ceilings(entry, ceiling, fits):
    if fits:
        check_ceiling(policy(entry), [("acme", ceiling)])
    else:
        with pytest.raises(CaissonError, match="ceiling of scope acme"):
            check_ceiling(policy(entry), [("acme", ceiling)])


def test_only_a_cidr_covers_an_address_and_a_denied_one_covers_names_that_lead_there():
    address = parse_host("192.0.2.7")
    assert "CIDR" in Egress(policy("*")).connection(address, 443).reason
    egress = Egress(
        policy("192.0.2.0/24", "a.test"), [("", policy("0.0.0.0/0", deny=["192.0.2.8"]))]
    )
    assert egress.connection(address, 22).handling is Handling.OPAQUE
    assert not egress.connection(parse_host("192.0.2.8"), 22).allowed
    assert egress.resolved(address.address, 443).allowed
    for spelling in ("::ffff:192.0.2.8", "64:ff9b::192.0.2.8", "2002:c000:208::1"):
        assert egress.resolved(ip_address(spelling), 443).rule == "deny 192.0.2.8/32"


def test_tls_is_left_alone_only_where_no_rule_needs_it():
    egress = Egress(policy("*", deny=[rule("a.test", ["POST"])]))
    assert egress.connection(A, 443).handling is Handling.INSPECT and egress.narrows(A, 443)
    other = parse_host("b.test")
    assert egress.connection(other, 443).handling is Handling.TUNNEL
    assert not egress.narrows(other, 443)
    assert (
        Egress(policy("*"), [("", policy("a.test"))]).connection(A, 443).handling
        is Handling.INSPECT
    )


def test_registry_profiles_install_but_do_not_publish():
    npm = parse_host("registry.npmjs.org")
    egress = Egress(policy("npm"))
    assert egress.request(npm, 443, True, "GET", "/@acme%2fapp").rule.startswith("npm (")
    assert egress.request(npm, 443, True, "POST", "/-/npm/v1/security/advisories/bulk").allowed
    assert not egress.request(npm, 443, True, "PUT", "/app").allowed
    assert not Egress(policy("*", deny=["npm"])).name(npm).allowed


def test_the_docker_profile_pulls_but_does_not_push():
    egress = Egress(policy("docker"))

    def allowed(method, host, path):
        return egress.request(parse_host(host), 443, True, method, path).allowed

    for registry in ("registry-1.docker.io", "ghcr.io", "quay.io", "public.ecr.aws"):
        assert allowed("HEAD", registry, "/v2/acme/app/manifests/1")
        assert not allowed("PUT", registry, "/v2/acme/app/manifests/1")
        assert not allowed("POST", registry, "/v2/acme/app/blobs/uploads/")
    assert allowed("POST", "auth.docker.io", "/token")
    assert allowed("GET", "cdn03.quay.io", "/layer")
    assert not allowed("GET", "anyones.cloudfront.net", "/layer")


def test_a_binding_covers_its_hosts_port_and_methods():
    binding = SecretBinding(Binding(hosts=["https://A.test/", "*.b.test:8443"], header="X-Key"))
    assert binding.to_proto() == Binding(hosts=["a.test", "*.b.test:8443"], header="X-Key: {}")
    assert binding.covers(A, 443, "POST", "/") and not binding.covers(A, 443, "TRACE", "/")
    assert not binding.covers_host(A, 80) and not binding.covers_host(parse_host("b.test"), 8443)
    assert binding.covers_host(parse_host("x.b.test"), 8443)
    bearer = SecretBinding(Binding(hosts=["a.test"], methods=["get"], header="A: Bearer {};v=1"))
    assert bearer.header == ("A", "Bearer ", ";v=1") and not bearer.covers(A, 443, "POST", "/")


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"hosts": [h]}
            for h in ("*", "*.com", "github", "http://a.test", "tcp://a.test:1", "10.0.0.1")
        ),
        *({"header": h} for h in ("Host", "A B", "A: {}\r\nB: c", "A: {}{}", "A: b", ": {}")),
        *({"header": h} for h in ("X-HTTP-Method-Override", "x_original_url", "Content_Length")),
    ],
)
def test_an_unsafe_binding_is_refused(fields):
    with pytest.raises(PolicyError):
        SecretBinding(Binding(**{"hosts": ["a.test"], **fields}))


@given(policies)
def test_explain_agrees_with_the_gateway(document):
    for name, port, tls, method, path in EVERY_REQUEST[::23]:
        url = f"http{'s' * tls}://user:pw@{name}:{port}{path}?q#f"
        answer = explain(url, method, document, [], {})
        assert answer.allowed == model(document, name, port, tls, method, path)


@pytest.mark.parametrize(
    ("url", "allow", "allowed", "usable"),
    [
        ("a.test/v1/x", "a.test", True, True),
        ("a.test/v1/x", "*", True, True),
        ("a.test/v2", "a.test", True, False),
        ("http://a.test:443/v1", "a.test:443", True, False),
        ("a.test/v1", "tcp://a.test:443", True, False),
        ("a.test/v1", "b.test", False, False),
        ("tcp://a.test:443", "a.test", False, False),
    ],
)
def test_explain_says_whether_a_secret_goes_along(url, allow, allowed, usable):
    answer = explain(url, "", policy(allow), [], {"T": Binding(hosts=["a.test"], paths=["/v1"])})
    assert (answer.allowed, answer.secrets[0].usable) == (allowed, usable)
