"""Budgets, rates, rotation, revocation and live policy, judged by what the origin received."""

import secrets
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from tests.support.testbed import addresses, streams
from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import GuestError, Probe, request

NAMES = ["BUDGETED", "SHARED", "RATED", "ROTATED", "REVOKED", "PLAIN"]
DATABASE = f"tcp://db.test:{addresses.DATABASE_PORT}"
RULES = ["api.test", "notes.test", DATABASE]


@pytest.fixture(scope="module")
def values(product):
    for scope in ("acme", "acme/research", "acme/research/alice", "acme/research/bob"):
        product.client.scopes.create(scope)
    values = {name: secrets.token_hex(16) for name in NAMES}
    limits = {"BUDGETED": {"budget": 10}, "RATED": {"rate": "3/hour"}}
    for name, value in values.items():
        options = {"hosts": ["api.test"], "scope": "acme"} | limits.get(name, {})
        product.client.secrets.set(name, value, shared=True, **options)
    return values


@pytest.fixture(scope="module")
def alice(product, values):
    with product.sandbox(allow=RULES, secrets=NAMES, scope="acme/research/alice") as box:
        yield Probe(box)


@pytest.fixture(scope="module")
def bob(product, values):
    with product.sandbox(allow=RULES, secrets=NAMES, scope="acme/research/bob") as box:
        yield Probe(box)


@pytest.fixture
def marker():
    return secrets.token_hex(8)


def all_at_once(probes, each, secret, marker):
    """Connects first, so that the requests themselves leave together."""
    with ExitStack() as stack:
        opened = {p: [stack.enter_context(p.tls("api.test")) for _ in range(each)] for p in probes}
        fields = {probe: f"Authorization: Bearer {probe.placeholder(secret)}" for probe in probes}
        for probe, connections in opened.items():
            data = request("api.test", f"/{marker}", fields[probe])
            probe.call("send", [connection.handle for connection in connections], data)
        return [each.response() for connections in opened.values() for each in connections]


def statuses(responses):
    return Counter(response.status for response in responses)


def credentials(internet, marker):
    arrived = internet.ledger.marked(marker)
    return [each.header("authorization").removeprefix("Bearer ") for each in arrived]


def test_fifty_at_once_against_a_budget_of_ten(alice, internet, values, marker):
    responses = all_at_once([alice], 50, "BUDGETED", marker)
    assert credentials(internet, marker) == [values["BUDGETED"]] * 10
    assert statuses(responses) == {200: 10, 429: 40}


def test_a_parents_limit_binds_the_sum_of_its_children(product, alice, bob, internet, marker):
    product.cli("scope", "set", "acme/research", "--secret", "SHARED", "--budget", "7")
    for child in ("alice", "bob"):
        product.cli("scope", "set", f"acme/research/{child}", "--secret", "SHARED", "--budget", "6")
    assert statuses(all_at_once([alice, bob], 6, "SHARED", marker)) == {200: 7, 429: 5}
    assert len(credentials(internet, marker)) == 7


def test_past_a_rate_the_guest_is_told_when_to_retry(alice, internet, marker):
    responses = all_at_once([alice], 5, "RATED", marker)
    assert len(credentials(internet, marker)) == 3
    waits = [int(each.getheader("Retry-After")) for each in responses if each.status == 429]
    assert len(waits) == 2
    assert all(0 < wait <= 3600 for wait in waits)


def test_rotation_reaches_the_next_request_of_an_open_connection(
    product, alice, internet, values, marker
):
    field = f"Authorization: Bearer {alice.placeholder('ROTATED')}"
    new = secrets.token_hex(16)
    with alice.tls("api.test") as connection:
        connection.ask(request("api.test", f"/keep?key={marker}", field))
        product.client.secrets.rotate("ROTATED", new, scope="acme")
        connection.ask(request("api.test", f"/{marker}", field))
        assert credentials(internet, marker) == [values["ROTATED"], new]
        # The origin may honour the old value for a while yet.
        kept = connection.ask(request("api.test", f"/kept?key={marker}"))
        assert kept.body.decode() == field.removeprefix("Authorization: ")


def test_revocation_reaches_the_next_request_of_an_open_connection(
    product, alice, internet, values, marker
):
    field = f"Authorization: Bearer {alice.placeholder('REVOKED')}"
    with alice.tls("api.test") as connection:
        connection.ask(request("api.test", f"/{marker}", field))
        product.client.secrets.delete("REVOKED", scope="acme")
        connection.ask(request("api.test", f"/{marker}", field))
    assert credentials(internet, marker).count(values["REVOKED"]) == 1


def test_secrets_outlive_a_new_root_key_and_a_restart(product, alice, internet, values, marker):
    product.client.secrets.rotate_root_key()
    with product.without("netgw"), product.without("vault"):
        pass

    def arrives():
        with suppress(GuestError):
            alice.get("api.test", f"/{marker}", token=alice.placeholder("PLAIN"))
        return values["PLAIN"] in credentials(internet, marker)

    assert eventually(arrives)


def open_events(stack, probe, host, gate):
    connection = stack.enter_context(probe.tls(host))
    connection.send(request(host, f"/events?gate={gate}"))
    connection.receive_until(b"first")
    return connection


def test_a_new_policy_ends_just_the_connections_that_it_forbids(alice, internet, marker):
    with ExitStack() as stack:
        kept, cut = (open_events(stack, alice, host, marker) for host in ("api.test", "notes.test"))
        opaque = stack.enter_context(alice.tcp("db.test", addresses.DATABASE_PORT))
        opaque.receive_until(streams.DATABASE_GREETING)
        alice.box.set_policy(allow=["api.test"])
        stack.callback(alice.box.set_policy, allow=RULES)
        internet.pages.release(marker)
        kept.receive_until(b"second")
        cut.drain()
        opaque.drain()
    assert b"second" not in cut.received


def test_a_new_ceiling_binds_a_running_sandbox(product, bob, internet, marker):
    with ExitStack() as stack:
        address = bob.resolve("notes.test")
        cut = open_events(stack, bob, "notes.test", "never")
        product.cli("scope", "set", "acme/research/bob", "--allow", "api.test")
        cut.drain()
    with suppress(GuestError):
        bob.get("notes.test", f"/{marker}", at=address)
    assert bob.get("api.test").status == 200
    assert not internet.ledger.saw(marker)
