import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_lib.policy import Egress, Host, PolicyError, normalise_policy
from caisson_proto.api.v1.policy_pb2 import Policy
from tests.support.policies import policy, rule


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" API.Example.com. ", "api.example.com"),
        ("HTTPS://api.example.com/", "api.example.com"),
        ("wss://api.example.com:8443", "api.example.com:8443"),
        ("https://*.Bücher.example", "*.xn--bcher-kva.example"),
        ("TCP://DB.example.com:5432/", "tcp://db.example.com:5432"),
        ("192.0.2.1", "192.0.2.1/32"),
        ("192.0.2.1:5432", "tcp://192.0.2.1:5432"),
        ("https://192.0.2.1", "tcp://192.0.2.1:443"),
        ("[2001:db8::1]:22", "tcp://[2001:db8::1]:22"),
        ("2001:DB8::/32", "2001:db8::/32"),
        ("PyPI", "pypi"),
        ("http://pypi", "pypi."),
        ("db:8080", "db:8080"),
        ("cafe.de", "cafe.de"),
    ],
)
def test_a_rule_is_understood(text, expected):
    assert normalise_policy(policy(text, expected)) == policy(expected)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        (
            "https://github.com/acme/app?x=1",
            'Write github.com. To narrow it, add paths = ["/acme/app"]',
        ),
        ("github.com/*", "Write github.com."),
        ("https://registry.npmjs.org/@acme/app", "Write registry.npmjs.org."),
        ("postgres://db.example.com:5432/app", "'tcp://db.example.com:5432'"),
        ("tcp://db.example.com", "needs a port"),
        ("git@github.com:acme/app.git", "tcp://github.com:22"),
        ("api-*.example.com", "'*.example.com'"),
        (".example.com", "'*.example.com'"),
        ("*:443", "'*' alone"),
        ("*.192.0.2.1", "CIDR"),
        ("10.0.0.1/8", "10.0.0.0/8"),
        ("10.0.0.0/33", "not a CIDR"),
        ("::ffff:10.0.0.0/104", "as IPv4"),
        ("010.0.0.1", "ambiguous"),
        ("a.com, b.com", "each host on its own"),
        ("pip", "Did you mean pypi?"),
        (rule("pypi", ["GET"]), "takes no methods"),
        (rule("tcp://a.com:1", ["GET"]), "opaque"),
        (rule("a.com", ["GET,POST"]), "each on its own"),
        (rule("a.com", paths=["repos"]), "start with '/'"),
        (rule("a.com", paths=["/repos/*"]), "write '/repos'"),
        (rule("a.com", paths=["/a?b=c"]), "path '/a'"),
        (rule("a.com", paths=["/a/../b"]), "dot segment"),
    ],
)
def test_a_rule_is_refused_with_the_right_spelling(entry, advice):
    with pytest.raises(PolicyError, match=re.escape(advice)):
        normalise_policy(policy(entry))


@pytest.mark.parametrize(
    "text", ["https://x:hunter2@a.com/", "https://x:hunter2/b@a.com", "https://a.com/?key=hunter2"]
)
def test_a_pasted_credential_is_not_repeated(text):
    with pytest.raises(PolicyError) as caught:
        normalise_policy(policy(text))
    assert "hunter2" not in caught.value.message


def test_a_policy_may_be_large_but_not_huge():
    hosts = [f"service-{number}.internal.example.com" for number in range(1024)]
    assert len(normalise_policy(policy(*hosts, deny=hosts)).deny) == 1024
    with pytest.raises(PolicyError, match="128 KiB"):
        normalise_policy(policy(*(rule(host, paths=["/a" * 100]) for host in hosts)))


HOST_PIECES = "https:// tcp:// *. * a B.c é . : :80 / /8 10.0.0.0 :: [::1] @ ? npm"
PATH_PIECES = "/ /a b . %2F %41 %25 %2A %20 é % ; *"


def glued(pieces):
    piece = st.sampled_from([*pieces.split(), " ", "\n"])
    return st.lists(piece, max_size=6).map("".join) | st.text(max_size=10)


@settings(max_examples=1000)
@given(glued(HOST_PIECES), st.lists(glued(PATH_PIECES), max_size=1))
def test_any_rule_is_refused_or_normalises_to_a_fixed_point(host, paths):
    try:
        once = normalise_policy(policy(rule(host, paths=paths)))
    except PolicyError as error:
        assert error.message.isprintable()
    else:
        assert normalise_policy(once) == once


def test_a_recordings_name_has_one_spelling():
    named = normalise_policy(Policy(record=" Deps-1.x_y ", replay="a" * 63))
    assert (named.record, named.replay) == ("deps-1.x_y", "a" * 63)
    for name in (" ", "-a", "..", "a/b", "a" * 64, "\u212a"):
        with pytest.raises(PolicyError, match="cannot name a recording"):
            normalise_policy(Policy(replay=name))


def test_denying_a_profile_leaves_the_rest_of_a_shared_host():
    egress, host = Egress(policy("*", deny=["go"])), Host("storage.googleapis.com")
    assert not egress.request(host, 443, True, "PUT", "/proxy-golang-org-prod/a").allowed
    assert egress.request(host, 443, True, "GET", "/another").allowed
