"""Rights follow a sandbox through suspend, rollback and fork, and never grow on the way."""

import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest

from tests.support.size import size
from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import GuestError, Probe, request

VALUE = secrets.token_hex(16)
RULES = ["api.test", "notes.test"]
CYCLES = size(usual=3, full=20)


@dataclass(frozen=True)
class Remembered:
    """What a long-lived process learnt before anything was suspended or forked."""

    pid: int
    placeholder: str
    addresses: dict[str, str]


@pytest.fixture(scope="module")
def box(product):
    product.client.scopes.create("lasting")
    product.client.secrets.set("LASTING", VALUE, hosts=["api.test"], scope="lasting")
    with product.sandbox(allow=RULES, secrets=["LASTING"], scope="lasting") as box:
        yield box


@pytest.fixture(scope="module")
def remembered(box):
    probe = Probe(box)
    addresses = {name: probe.resolve(name) for name in RULES}
    return Remembered(probe.pid, probe.placeholder("LASTING"), addresses)


@pytest.fixture
def reaching(internet, remembered):
    """Makes one request with no new lookup, and gives the credentials that arrived."""

    def reach(box, host):
        marker = secrets.token_hex(8)
        with suppress(GuestError):
            Probe(box, remembered.pid).get(
                host, f"/{marker}", token=remembered.placeholder, at=remembered.addresses[host]
            )
        return [each.header("authorization") for each in internet.ledger.marked(marker)]

    return reach


def uses(product, box):
    return sum(bool(record.secrets) for record in product.audit(box) if record.kind == "request")


def test_hosts_and_secrets_work_at_once_after_each_resume(box, reaching):
    for _ in range(CYCLES):
        box.suspend()
        box.resume()
        assert reaching(box, "api.test") == [f"Bearer {VALUE}"]


def test_a_policy_narrowed_during_sleep_holds_on_waking(box, reaching):
    assert reaching(box, "notes.test")
    box.suspend()
    box.set_policy(allow=["api.test"])
    try:
        assert not reaching(box, "notes.test")
    finally:
        box.set_policy(allow=RULES)


def test_a_fork_has_its_parents_rights_of_the_moment_and_its_own_trail(product, box, reaching):
    box.set_policy(allow=["api.test"])
    (fork,) = box.fork()
    with fork:
        box.set_policy(allow=RULES)
        before = uses(product, box)
        assert reaching(fork, "api.test") == [f"Bearer {VALUE}"]
        assert (uses(product, box), uses(product, fork)) == (before, 1)
        assert not reaching(fork, "notes.test")
        assert reaching(box, "notes.test")


def test_a_snapshot_carries_no_rights(product, box, reaching):
    """Its memory holds a placeholder and stand-in addresses, which are worth nothing alone."""
    snapshot = box.snapshot()
    with product.sandbox(snapshot, allow=["api.test"], scope="lasting") as copy:
        assert not reaching(copy, "notes.test")
        assert f"Bearer {VALUE}" not in reaching(copy, "api.test")
    box.set_policy(allow=["api.test"])
    try:
        box.rollback(snapshot)
        assert not reaching(box, "notes.test")
        assert reaching(box, "api.test") == [f"Bearer {VALUE}"]
    finally:
        box.set_policy(allow=RULES)


def test_an_open_connection_counts_as_activity(product):
    """The host opens it, inside the namespace, so that no process keeps the guest awake."""
    with product.sandbox(allow=["api.test"]) as box:
        address = box.run("getent ahostsv4 api.test", check=True).stdout.split()[0]
        with product.namespace_of(box).entered():
            connection = socket.create_connection((address, 80), timeout=60)
        with connection:
            connection.sendall(request("api.test", "/events?gate=never"))
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
            box.set_timers(idle_pause=1)
            # Several rounds of the scheduler's timers.
            time.sleep(7)
            assert box.refresh().state == "running"
        assert eventually(lambda: box.refresh().state == "paused")
