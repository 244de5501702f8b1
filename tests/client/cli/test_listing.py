import os
import subprocess
import sys
import typing

import pytest
from click.testing import CliRunner

from caisson.cli import caisson, fast_path
from caisson.cli.commands import listing
from caisson.records import State

ROUTE = "GET /v1/sandboxes"
RECORD = {
    "id": "box1",
    "state": "SANDBOX_STATE_PAUSED",
    "template": "k3x9q2m7w1p5r8t4v6y0",
    "template_name": "data",
    "shape": {"cpus": 2, "memory_mib": 1536},
    "create_time": "2020-01-02T03:04:05.123456789Z",
    "labels": {"b": "\x1b[2J", "a": "1"},
}


def page(server, *records, then=""):
    return server.reply(sandboxes=records, next_page_token=then)


def ls(*arguments):
    return CliRunner().invoke(caisson, ["ls", *arguments], color=True, catch_exceptions=False)


def test_the_states_are_the_sdks():
    assert typing.get_args(State) == listing.STATES


def test_a_local_listing_loads_neither_httpx_nor_protobuf(server):
    server.on(ROUTE, page(server, RECORD))
    argv = [sys.executable, "-X", "importtime", "-m", "caisson", "ls", "-q"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert result.stdout == "box1\n" and "click" in result.stderr
    assert "httpx" not in result.stderr and "protobuf" not in result.stderr


@pytest.mark.parametrize(
    "arguments", [[], ["-q"], ["--all"], ["--state", "Lost", "-l", "a=é +&=", "-l", "b="]]
)
def test_the_shortcut_asks_and_shows_what_the_sdk_would(server, monkeypatch, arguments):
    server.on(ROUTE, page(server, RECORD))
    quick = ls(*arguments).stdout
    monkeypatch.setattr(fast_path, "get", lambda _: None)
    assert "box1" in quick and quick == ls(*arguments).stdout
    first, second = server.received
    assert first.query == second.query
    assert first.headers["Authorization"] == second.headers["Authorization"]


def test_a_wait_for_the_store_and_a_recovery_show_in_the_state(server, monkeypatch):
    waiting = {"state": "SANDBOX_STATE_RUNNING", "waits_for_store": True, "state_reason": "why"}
    recovering = {"state": "SANDBOX_STATE_LOST", "recovering": True}
    server.on(ROUTE, page(server, RECORD | waiting, RECORD | recovering))
    quick = ls().stdout
    monkeypatch.setattr(fast_path, "get", lambda _: None)
    assert "running (why)" in quick and "lost (recovering)" in quick and quick == ls().stdout


def test_every_page_is_listed(server):
    first, second = page(server, RECORD, then="2"), page(server, RECORD | {"id": "box2"})
    server.on(ROUTE, lambda handler: (second if "page_token" in handler.path else first)(handler))
    assert ls("-q").stdout == "box1\nbox2\n"


def test_failures_are_retried_and_explained_by_the_sdk(server):
    server.on(ROUTE, server.hang_up, server.hang_up, page(server, RECORD))
    assert ls("-q").stdout == "box1\n"
    server.on(ROUTE, server.error("UNAUTHENTICATED", "Bad key."))
    assert ls().stderr == "caisson: Bad key. [unauthenticated]\n"
    for body in (b"<html>", b'{"sandboxes": 1, "next_page_token": ""}'):
        server.on(ROUTE, server.raw(body))
        assert "not Caisson's" in ls().stderr


def test_the_shortcut_never_sends_in_the_clear_what_was_meant_for_tls(server, monkeypatch):
    server.on(ROUTE, page(server))
    assert fast_path.get("/v1/sandboxes")
    monkeypatch.setenv("CAISSON_URL", os.environ["CAISSON_URL"].replace("http", "https"))
    assert fast_path.get("/v1/sandboxes") is None
    assert len(server.received) == 1
