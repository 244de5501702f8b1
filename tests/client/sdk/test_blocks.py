"""What a `with` block does to a sandbox, against a scripted server."""

import threading
import time

import pytest

from caisson import AsyncSandbox, Sandbox
from caisson._sync import lease_renewal
from caisson.cli.lease import leased_sandbox
from caisson.cli.signals import Signals

RENEW, DELETE = "PUT /v1/sandboxes/box1/lease", "DELETE /v1/sandboxes/box1"


@pytest.fixture
def renewed(server, monkeypatch):
    """Waits for a renewal that works, which comes after two that fail."""
    monkeypatch.setattr(lease_renewal, "RENEWAL_SECONDS", 0.01)
    done = threading.Event()

    def answer(handler):
        server.reply()(handler)
        done.set()

    server.on(RENEW, server.hang_up, server.error("UNAVAILABLE"), answer)
    return lambda: done.wait(60)


def renewals_end():
    for thread in threading.enumerate():
        if thread.name == "caisson-lease":
            thread.join(60)
            assert not thread.is_alive()


def test_a_block_leaves_alone_a_sandbox_that_it_did_not_make(server):
    server.on("GET /v1/sandboxes", server.reply(sandboxes=[{"id": "box1"}]))
    with Sandbox.connect("box1"), Sandbox.list()[0]:
        pass
    assert {each.method for each in server.received} == {"GET"}


async def test_so_does_an_async_one(server):
    async with await AsyncSandbox.connect("box1"):
        pass
    assert {each.method for each in server.received} == {"GET"}


@pytest.mark.parametrize("forked", [False, True])
def test_a_block_renews_through_failures_until_it_deletes(server, renewed, forked):
    server.on("POST /v1/sandboxes/box1/fork", server.reply(sandboxes=[{"id": "box1"}]))
    with Sandbox.connect("box1").fork()[0] if forked else Sandbox.create():
        assert server.saw(RENEW) and renewed()
    assert {each.json["seconds"] for each in server.saw(RENEW)} == {900}
    assert server.saw(DELETE)
    renewals_end()


async def test_a_blocked_event_loop_does_not_stop_renewals(server, renewed):
    async with await AsyncSandbox.create(lease="1h"):
        assert renewed()
    assert server.saw(RENEW)[-1].json["seconds"] == 3600
    renewals_end()


def test_there_is_no_lease_without_a_block_or_when_it_is_off(server, renewed):
    Sandbox.create()
    with Sandbox.create(lease="off"), leased_sandbox({"lifetime": 0}, Signals()):
        time.sleep(0.1)
    assert not any(b"lease" in each.body for each in server.received) and not server.saw(RENEW)


def test_runs_sandbox_has_its_lease_from_the_start(server, renewed):
    with leased_sandbox({"lifetime": None}, Signals()):
        assert renewed()
    assert server.received[0].json["lease_seconds"] == 900 and server.saw(DELETE)
