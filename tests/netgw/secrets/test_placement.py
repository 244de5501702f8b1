"""A value in a URL, hints about placeholders that stay, and credentials of the guest's own."""

import secrets
from itertools import pairwise
from urllib.parse import quote

import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from caisson_netgw.policy.secret import Secret
from caisson_netgw.secrets.hints import BodyWatch
from caisson_proto.api.v1 import audit_pb2 as audit
from caisson_proto.vault.v1.gateway_pb2 import GrantedSecret
from tests.support.policies import policy
from tests.support.testbed.ledger import eventually

API = "https://api.test"


def nothing_holds(box, *texts):
    kept = str(box.records()) + box.rig.netgw.log.read_text() + box.rig.vault.log.read_text()
    return not any(text in kept for text in texts)


def test_a_value_goes_in_the_named_parameter_and_no_other(rig, holding, web):
    value = f"AIza+/&{secrets.token_hex(12)}"
    box = holding("api.test", value=value, in_query=["key"])
    held = box.placeholder
    web.request("POST", f"{API}/v1beta/models/m:generateContent?alt=sse&key={held}&{box.id}")
    web.request("GET", f"{API}/{held}?q={held}&key={held}x&monkey={held}&{box.id}")
    named, elsewhere = rig.internet.ledger.marked(box.id)
    assert named.query == {"alt": "sse", "key": value}
    assert elsewhere.text.count(held) == 4
    assert [each.method for each in box.records(secrets=["TOKEN"], host="api.test")] == ["POST"]
    assert "--in-query" in box.recorded(method="GET")[0].reason
    assert nothing_holds(box, value[-24:])


@pytest.mark.parametrize(
    ("start", "form"), [("/bot", "123456:AA{}"), ("/services/", "T01/B02/{}"), ("/k/", "a b:{}")]
)
def test_a_value_goes_at_the_named_place_in_the_path(rig, holding, web, start, form):
    value = form.format(secrets.token_hex(12))
    box = holding("api.test", value=value, in_path=[start + "{}"], paths=[start + "{}/send"])
    held = box.placeholder
    web.request("GET", f"{API}{start}{held}/send/{held}?text={held}&{box.id}")
    web.request("GET", f"{API}{start}{held}/delete?{box.id}")
    sent, unbound = rig.internet.ledger.marked(box.id)
    assert (sent.path, sent.query["text"]) == (f"{start}{value}/send/{held}", held)
    assert unbound.path == f"{start}{held}/delete"
    (use,) = box.records(secrets=["TOKEN"], host="api.test")
    assert use.path == f"{start}{held}/send/{held}"

    rig.internet.pages.publish(f"/{box.id}", sent.target.encode(), "text/plain")
    assert value[-24:].encode() not in web.request("GET", f"{API}/{box.id}").data
    # As if someone had put the value itself into the guest.
    assert web.request("GET", API + sent.target).status == 403
    box.recorded(outcome=audit.AUDIT_OUTCOME_DENIED)
    assert nothing_holds(box, value[-24:])


def test_a_placeholder_that_is_not_replaced_leaves_a_hint(holding, web):
    box = holding("api.test", "docs.test", methods=["GET", "POST"])
    held, bearer = box.placeholder, {"Authorization": f"Bearer {box.placeholder}"}
    web.request("GET", f"{API}/fine", headers=bearer)
    web.request("GET", "https://docs.test/host", headers=bearer)
    web.request("GET", "http://api.test/plain", headers=bearer)
    web.request("PUT", f"{API}/method", headers=urllib3.make_headers(basic_auth=f"me:{held}"))
    web.request("GET", f"{API}/url?key={held}")
    web.request("GET", f"{API}/other", headers={"X-Key": f"caisson_placeholder_{'0' * 32}"})
    web.request("POST", f"{API}/body", iter([b"x" * 200_000, held[:9].encode(), held[9:].encode()]))
    wanted = {
        "/host": "not bound to docs.test:443",
        "/plain": "only over HTTPS",
        "/method": "not bound to this method",
        "/url": "in the URL",
        "/other": "not one of this sandbox's",
        "/body": "in the body",
    }

    def hints():
        return {r.path: r.reason for r in box.records(kind=audit.AUDIT_KIND_REQUEST) if r.reason}

    assert eventually(lambda: hints().keys() == wanted.keys(), 20), hints()
    assert all(words in hints()[path] for path, words in wanted.items()), hints()
    assert [each.path for each in box.records(secrets=["TOKEN"], host="api.test")] == ["/fine"]


@given(st.lists(st.integers(0, 120)), st.booleans())
def test_a_body_gives_one_hint_however_it_is_cut(cuts, whole):
    held = "caisson_placeholder_" + "a" * 32
    watch = BodyWatch([Secret(GrantedSecret(name="T", binding={"hosts": ["a.test"]}), held)])
    body = (f"s={held if whole else held[:-1]}&" * 2).encode()
    hints = [watch.feed(body[a:b]) for a, b in pairwise([0, *sorted(cuts), len(body)])]
    assert len(list(filter(None, hints))) == whole


@pytest.mark.parametrize("allowed", [False, True])
def test_a_guest_s_own_credential_is_refused_unless_the_secret_allows(rig, holding, web, allowed):
    box = holding("api.test", "docs.test", paths=["/v1"], allow_guest_credentials=allowed)
    own = {"Authorization": "Bearer mine"}
    for url in (f"{API}/v1", f"{API}/elsewhere", "http://api.test/"):
        response = web.request("GET", f"{url}?{box.id}", headers=own)
        assert response.status == (200 if allowed else 403)
    assert allowed or b"--allow-guest-credentials" in response.data
    assert len(rig.internet.ledger.marked(box.id)) == 3 * allowed
    assert web.request("GET", "https://docs.test/", headers=own).status == 200
    echoed = web.request("GET", f"{API}/echo?of=cookie", headers={"Cookie": "session=mine"})
    assert (echoed.status, echoed.data) == (200, b"session=mine" * allowed)
    if not allowed:
        assert len(box.recorded(rule="guest-credential")) >= 1
        assert "cookies were removed" in box.recorded(path="/echo")[0].reason


def test_a_header_set_leaves_the_guest_s_other_credentials_alone(rig, guest):
    box = guest()
    header = {"host": "api.test", "name": "X-Api-Key", "value": box.value}
    allowed = policy("api.test")
    allowed.header_set = rig.vault.CreateHeaderSet(scope=box.scope, headers=[header]).id
    issued = rig.vault.IssueGrant(
        sandbox_id=box.id, scope=box.scope, worker_id="local", policy=allowed
    )
    rig.netgw.BindNetwork(sandbox_id=box.id, grant=issued.grant)
    box.curl(f"{API}/{box.id}", "-H", "Authorization: Bearer mine", "-H", "X-Api-Key: dummy")
    (arrived,) = rig.internet.ledger.marked(box.id)
    assert (arrived.header("authorization"), arrived.header("x-api-key")) == (
        "Bearer mine",
        box.value,
    )


def test_a_value_is_redacted_in_a_url_that_is_quoted_in_another(rig, holding, web):
    """As a redirect to a login page quotes it."""
    value = f"a+b/{secrets.token_hex(12)}="
    box = holding("api.test", value=value, in_query=["key"])
    web.request("GET", f"{API}/v1?key={box.placeholder}&{box.id}")
    (arrived,) = rig.internet.ledger.marked(box.id)
    rig.internet.pages.publish(f"/{box.id}", quote(arrived.target).encode(), "text/plain")
    shown = web.request("GET", f"{API}/{box.id}").data.decode()
    assert box.placeholder in shown and value[4:-1] not in shown


def test_a_made_up_placeholder_is_a_password_of_the_guest_s_own(holding, web):
    box = holding("api.test")
    for password, status in ((box.placeholder, 200), (f"caisson_placeholder_{'0' * 32}", 403)):
        login = urllib3.make_headers(basic_auth=f"me:{password}")
        assert web.request("GET", API, headers=login).status == status
