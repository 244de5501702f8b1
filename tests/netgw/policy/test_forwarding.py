"""What a proxy is sent, what of its answers a guest gets, and which names it may resolve."""

from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.model.upstream_proxy import UpstreamProxy
from caisson_lib.policy import Egress, parse_host
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.forwarding import for_proxy, is_from_proxy, may_quote_request
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols import syntax
from caisson_netgw.protocols.http import HttpRequest, field
from caisson_proto.api.v1.policy_pb2 import Policy
from tests.support.policies import policy, rule

_STEERING = [
    field(b"Proxy-Authorization", b"Basic guest"),
    field(b"PROXY_Connection", b"guest"),
    field(b"Connection", b"guest, proxy-authorization"),
    field(b"Host", b"GUEST.test."),
    field(b"X-Forwarded-For", b"guest"),
    field(b"Max-Forwards", b"guest"),
]


@given(
    host=st.sampled_from(["a.test", "192.0.2.1", "2001:db8::1"]),
    port=st.sampled_from([80, 8080]),
    path=st.text("/@:?#\\.%a[]", max_size=8),
    fields=st.lists(st.sampled_from(_STEERING)),
    login=st.sampled_from([b"", b"Basic ours"]),
    has_body=st.booleans(),
)
def test_the_proxy_is_told_only_the_vetted_host(host, port, path, fields, login, has_body):
    fields = [*fields, field(b"Accept", b"*/*")]
    request = HttpRequest(b"POST", f"/{path}".encode(), b"1.1", list(fields))
    request.has_body = has_body
    head = syntax.format_request(for_proxy(request, parse_host(host), port, login))
    sent = syntax.parse_request(head)
    url = urlsplit(sent.target.decode())
    assert (url.hostname, url.port or 80, url.username) == (host, port, None)
    assert sent.values == {
        b"host": url.netloc.encode(),
        b"accept": b"*/*",
        b"connection": b"close" if has_body else b"keep-alive",
        **({b"proxy-authorization": login} if login else {}),
    }
    assert (request.fields, request.target) == (fields, f"/{path}".encode())


@pytest.mark.parametrize(
    ("status", "header", "own", "suspect"),
    [
        (200, "X-Squid-Error: ERR_DNS_FAIL 0", False, False),
        (302, "X-Squid-Error: 403 Access Denied", True, False),
        (407, "Content-Type: text/html", True, True),
        (503, "Server: any", False, True),
        (404, "Content-Type: text/html; note=/json", False, True),
        (404, "Content-Type: Application/Problem+JSON; charset=utf-8", False, False),
    ],
)
def test_which_responses_may_be_the_proxys_own(status, header, own, suspect):
    response = syntax.parse_response(f"HTTP/1.1 {status} X\r\n{header}\r\n\r\n".encode(), b"GET")
    assert (is_from_proxy(response), may_quote_request(response)) == (own, suspect)


@given(st.integers(300, 599), st.sampled_from([b"", b"ERR_DNS_FAIL "]))
def test_an_explanation_quotes_neither_the_proxy_nor_the_login(status, code):
    proxy = UpstreamProxy("http://me:hunter2@proxy.test:3128")
    text = proxy.explain("a.test:443", status, code + b"hunter2")
    assert f"{status} for a.test:443" in text and "hunter2" not in text


@pytest.mark.parametrize(
    "name",
    ["localhost", "LOCALHOST.", "a.localhost", "metadata", "metadata.google.internal", "a.b.svc"],
)
def test_a_local_name_is_not_left_to_the_proxy(name):
    request_checks.check_unresolved(parse_host(f"{name.rstrip('.')}.example.com"))
    with pytest.raises(Refusal):
        request_checks.check_unresolved(parse_host(name))


def test_an_unknown_address_is_taken_for_any_denied_one():
    name, range_ = parse_host("a.test"), "192.0.2.0/24"

    def allowed(own, *ceilings, port=443):
        return Egress(own, [("", each) for each in ceilings]).unresolved(port, name).allowed

    assert allowed(policy("*", deny=["b.test"]))
    assert not allowed(policy("*", deny=[range_]))
    assert not allowed(policy("*"), policy("*", deny=[range_]))
    one_port = policy("*", deny=["tcp://192.0.2.1:22"])
    assert allowed(one_port) and not allowed(one_port, port=22)
    excepted = Policy(open=True, allow=[rule("a.test")], deny=[rule("0.0.0.0/0")])
    assert allowed(excepted) and not allowed(excepted, policy("*", deny=[range_]))
