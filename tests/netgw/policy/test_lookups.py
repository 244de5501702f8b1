"""A name of the guest's making is looked up only if the guest could reach it unread."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import Handling, Host
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.lookups import Lookups
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.policy.request_checks import check_unresolved
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.vault.v1.gateway_pb2 import GetRightsResponse
from caisson_proto.vault.v1.grant_pb2 import Grant
from tests.support.policies import NAMES, PORTS, policies, policy, rule

SRV = "_mongodb._tcp.db.a.test"
TCP = "tcp://*.a.test:27017"


def effective(own, *ceilings):
    answer = GetRightsResponse(ceilings=[{"scope": "s", "policy": each} for each in ceilings])
    return EffectivePolicy(Grant(policy=own), answer)


def verdict(name, own, *ceilings):
    try:
        lookups = Lookups(effective(own, *ceilings))
        return "asked" if lookups.decide(Host(name), service=name[0] == "_") else "empty"
    except Refusal:
        return "refused"


@pytest.mark.parametrize("name", [SRV, "db.a.test"])
@pytest.mark.parametrize(
    ("expected", "own", "ceilings"),
    [
        ("asked", policy("db.a.test"), []),
        ("asked", policy(rule("db.a.test", ["GET"])), []),
        ("asked", policy(TCP), []),
        ("asked", policy("*"), []),
        ("asked", Policy(open=True), []),
        ("asked", Policy(open=True), [policy(TCP)]),
        ("asked", policy(TCP), [policy("*")]),
        ("asked", Policy(allow=[rule("*")], record="r"), []),
        ("empty", policy("*.a.test"), []),
        ("empty", policy("*.a.test:27017"), []),
        ("empty", policy(rule("*", ["GET"])), []),
        ("empty", policy("*", deny=[rule("*.a.test", ["POST"])]), []),
        ("empty", policy(TCP, deny=["*.a.test:27017"]), []),
        ("empty", policy("*"), [policy("*.a.test")]),
        ("empty", policy(TCP), [policy("tcp://*.a.test:5432")]),
        ("empty", Policy(allow=[rule("*"), rule("db.a.test")], replay="r"), []),
        ("empty", Policy(allow=[rule("db.a.test")], replay="r", record="r"), []),
        ("refused", policy(), []),
        ("refused", policy("a.test"), []),
        ("refused", policy("*", deny=["db.a.test"]), []),
        ("refused", policy("db.a.test"), [policy("b.test")]),
    ],
)
def test_what_each_kind_of_rule_gives(name, expected, own, ceilings):
    assert verdict(name, own, *ceilings) == expected


def test_a_service_of_the_guests_own_needs_a_rule_that_covers_it():
    name = "_data._tcp.db.a.test"
    assert verdict(name, policy("tcp://db.a.test:27017")) == "refused"
    assert verdict("_mongodb._data.db.a.test", policy("db.a.test")) == "refused"
    assert verdict(name, policy("*", deny=["db.a.test"])) == "refused"
    assert verdict(name, policy(name)) == verdict(name, policy(TCP)) == "asked"


def test_apt_is_sent_to_no_other_mirror():
    name = "_http._tcp.deb.debian.org"
    assert verdict(name, policy("apt")) == verdict(name, policy("*")) == "empty"


def test_a_star_does_not_list_the_workers_own_network():
    name = "_mongodb._tcp.db.prod.svc.cluster.local"
    assert verdict(name, policy("*")) == verdict("intranet", policy("*")) == "empty"
    assert verdict(name, policy("*", "tcp://*.prod.svc.cluster.local:27017")) == "asked"


@pytest.mark.parametrize("domain", ["consul", "intranet", "private", "internal"])
def test_a_local_domain_is_neither_listed_nor_left_to_the_proxy(domain):
    local, public = f"db.{domain}", f"db.{domain}.example.com"
    assert verdict(f"_mongodb._tcp.{local}", policy("*")) == "empty"
    assert verdict(f"_mongodb._tcp.{public}", policy("*")) == "asked"
    check_unresolved(Host(public))
    with pytest.raises(Refusal):
        check_unresolved(Host(local))


def test_nothing_is_looked_up_before_the_ceilings_are_known():
    with pytest.raises(Refusal):
        Lookups(EffectivePolicy(Grant(policy=policy("*")), None)).decide(Host(SRV), service=True)


@given(
    policies,
    st.lists(policies, max_size=2),
    st.sampled_from(["{}", "data.{}", "_data._tcp.{}", "_mongodb._tcp.data.{}"]),
    st.sampled_from(NAMES),
)
def test_text_of_the_guests_goes_only_where_a_connection_could_take_it(own, ceilings, form, name):
    name = form.format(name)
    if verdict(name, own, *ceilings) == "asked":
        host, rights = Host(name.removeprefix("_mongodb._tcp.")), effective(own, *ceilings)
        rights.name(host)
        handlings = set()
        for port in PORTS:
            with suppress(Refusal):
                handlings.add(rights.connection(host, port).handling)
        assert "data" not in name or handlings - {Handling.INSPECT}
