"""What the SDK sends, and what it sends again, when the server fails at awkward moments."""

import asyncio
import base64
import gc
import pickle
import threading
import time
from pathlib import Path

import pytest

from caisson import AsyncSandbox, Client, Rule, Sandbox, errors
from caisson_proto.api.v1 import error_pb2
from tests.support.installation import wait_for

CREATE = "POST /v1/sandboxes"
DELETE = "DELETE /v1/sandboxes/box1"
START = "POST /v1/sandboxes/box1/processes"
ATTACH = "GET /v1/sandboxes/box1/processes/7/events"
INPUT = "POST /v1/sandboxes/box1/processes/7/input"
SIGNAL = "POST /v1/sandboxes/box1/processes/7/signal"
READ = "GET /v1/sandboxes/box1/files/content"
WRITE = "PUT /v1/sandboxes/box1/files/content"
STAT = "GET /v1/sandboxes/box1/files/stat"


@pytest.fixture
def box(server):
    return Sandbox.connect("box1")


def keys(requests):
    return [request.json["idempotency_key"] for request in requests]


def test_create_sends_every_option(server, tmp_path):
    (tmp_path / "policy.toml").write_text('allow = ["a.example"]')
    Sandbox.create(
        "data",
        cpus=2,
        memory="1.5G",
        disk=100,
        env={"A": "b"},
        labels={"job": "7"},
        policy=tmp_path / "policy.toml",
        allow=["b.example", Rule(host="c.example", methods=["GET"])],
        deny="d.example",
        secrets="TOKEN",
        volumes={"/in": "inputs:ro", "/out": "outputs"},
        idle_suspend="off",
        lifetime="1h30m",
        scope="acme",
    )
    (request,) = server.received
    sent = request.json
    assert request.headers["Authorization"] == "Bearer key1"
    assert sent.pop("idempotency_key")
    assert sent == {
        "template": "data",
        "shape": {"cpus": 2, "memory_mib": 1536, "disk_mib": 100},
        "env": {"A": "b"},
        "labels": {"job": "7"},
        "policy": {
            "allow": [
                {"host": "a.example"},
                {"host": "b.example"},
                {"host": "c.example", "methods": ["GET"]},
            ],
            "deny": [{"host": "d.example"}],
        },
        "secrets": ["TOKEN"],
        "timers": {"idle_suspend_seconds": 0, "lifetime_seconds": 5400},
        "volumes": [
            {"volume": "inputs", "path": "/in", "read_only": True},
            {"volume": "outputs", "path": "/out"},
        ],
        "scope": "acme",
        "require_prepared": True,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": 0},
        {"memory": "lots"},
        {"memory": 2**40},
        {"lifetime": -1},
        {"env": {"PORT": 80}},
        {"volumes": {"name": "/path"}},
        {"policy": "/no/such/policy.toml"},
    ],
)
def test_a_bad_option_is_refused_before_any_call(server, options):
    with pytest.raises(errors.InvalidArgumentError):
        Sandbox.create(**options)
    assert not server.received


@pytest.mark.parametrize("name", ["", ".", ".."])
def test_an_id_cannot_name_another_route(server, name):
    with pytest.raises(errors.InvalidArgumentError):
        Sandbox.connect(name)
    with pytest.raises(errors.InternalError):
        Sandbox.connect(f"{name}/../workers?a#b")
    assert [each.path for each in server.received] == [
        f"/v1/sandboxes/{name}%2F..%2Fworkers%3Fa%23b"
    ]


def test_each_reason_has_a_class_of_its_own():
    names = [name for name, number in error_pb2.ErrorReason.items() if number]
    raised = [errors.from_reason(name, "Why.", "trace1") for name in names]
    assert [f"ERROR_REASON_{error.reason.upper()}" for error in raised] == names
    assert len({type(error) for error in raised}) == len(names)
    for error in raised:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.trace_id) == (type(error), "Why.", "trace1")


def test_a_newer_server_is_understood(server):
    server.on(CREATE, server.sandbox(state="SANDBOX_STATE_NEW", extra=1), server.error("NEW"))
    assert Sandbox.create().id == "box1"
    with pytest.raises(errors.CaissonError, match="No"):
        Sandbox.create()


def test_a_mutation_is_retried_under_one_key(server):
    server.on(CREATE, server.error("UNAVAILABLE"), server.hang_up, server.sandbox())
    Sandbox.create()
    Sandbox.create()
    *first, second = keys(server.saw(CREATE))
    assert len(first) == 3 and len(set(first)) == 1 and second not in first


def test_retries_end(server):
    server.on(CREATE, server.error("UNAVAILABLE"))
    with pytest.raises(errors.UnavailableError) as failure:
        Sandbox.create(client=Client(retry_for=0.05))
    assert failure.value.trace_id == "trace1"


def test_a_call_that_is_not_safe_to_repeat_is_repeated_only_if_nothing_was_done(server, box):
    move = "POST /v1/sandboxes/box1/files/move"
    server.on(move, server.error("NOT_RESIDENT"), server.hang_up, server.reply())
    with pytest.raises(errors.UnavailableError):
        box.files.move("a", "b")
    assert len(server.saw(move)) == 2


def test_a_removal_whose_answer_was_lost_succeeds(server):
    server.on("DELETE /v1/volumes/v", server.hang_up, server.error("NOT_FOUND"))
    Client().volumes.delete("v")
    with pytest.raises(errors.NotFoundError):
        Client().volumes.delete("v")


def test_calls_share_one_connection(server):
    server.on(START, server.process(b"hi"))
    server.on("PUT /v1/sandboxes/box1/lease", server.reply())
    with Sandbox.create() as box:
        box.run("a")
        box.run("b")
    Sandbox.create()
    assert len(server.received) == 6
    assert len({request.port for request in server.received}) == 1


def test_an_unbuilt_template_shows_progress(server):
    server.on(CREATE, server.error("TEMPLATE_NOT_READY"), server.sandbox())
    progress = (
        server.stream({"progress": "one\x1b[2J"}, whole=False),
        server.stream({"progress": "2"}),
    )
    server.on("POST /v1/templates/base/prepare", *progress)
    lines = []
    Sandbox.create(memory=256, on_progress=lines.append)
    assert lines == [r"one\x1b[2J", "2"]
    assert server.received[1].json == {"shape": {"memory_mib": 256}}
    assert len(set(keys(server.saw(CREATE)))) == 2


def test_lists_follow_their_pages(server):
    first = server.reply(sandboxes=[{"id": "a"}, {"id": "b"}], next_page_token="t")
    server.on("GET /v1/sandboxes", first, server.reply(sandboxes=[{"id": "c"}]), first)
    assert [box.id for box in Sandbox.list(labels={"k": "a&b"}, states=["paused"])] == list("abc")
    assert server.received[1].query == {
        "labels": ["k=a&b"],
        "states": ["SANDBOX_STATE_PAUSED"],
        "page_size": ["1000"],
        "page_token": ["t"],
    }
    assert [box.id for box in Sandbox.list(limit=1)] == ["a"]


def test_cut_output_goes_on_from_its_offset(server, box):
    server.on(START, server.process(b"caf\xc3", code=None))
    server.on(
        ATTACH,
        server.error("UNAVAILABLE"),
        server.process(code=None),
        server.process(b"\xa9 ", offset=4, code=None),
        server.process(b"noir", offset=6, code=3),
    )
    pieces = []
    result = box.run("brew", on_stdout=pieces.append)
    assert (result.stdout, result.exit_code, result.truncated) == ("café noir", 3, False)
    assert pieces == ["caf", "é ", "noir"]
    assert [request.query["offset"] for request in server.saw(ATTACH)] == [["4"]] * 3 + [["6"]]
    assert len(server.saw(START)) == 1


def test_a_start_whose_answer_was_lost_is_repeated_under_its_key(server, box):
    server.on(START, server.hang_up, server.process(b"once"))
    assert box.run("pay").stdout == "once"
    first, second = keys(server.saw(START))
    assert first == second


def test_input_whose_answer_was_lost_is_repeated_at_its_offset(server, box):
    server.on(START, server.process())
    server.on(INPUT, server.reply(), server.hang_up, server.reply())
    box.processes.start("cat", open_stdin=True).feed([b"ab", b"cd"])
    sent = [request.json for request in server.saw(INPUT)]
    assert [(each["offset"], base64.b64decode(each["data"])) for each in sent[:3]] == [
        ("0", b"ab"),
        ("2", b"cd"),
        ("2", b"cd"),
    ]
    assert sent[3]["close"]


def test_a_result_keeps_the_end_of_long_output(server, box):
    server.on(START, server.process(b"0123", b"4567", b"89"))
    result = box.run("count", max_output=5)
    assert (result.stdout, result.truncated) == ("56789", True)


def test_dropped_output_is_admitted(server, box):
    events = [{"started": 7}, {"skipped": "9", "offset": "9"}, {"exited": {}}]
    server.on(START, server.stream(*({"event": event} for event in events)))
    assert box.run("chatter").truncated


def test_a_wait_that_times_out_loses_nothing(server, box):
    server.on(START, server.process())
    server.on(ATTACH, server.process(b"a", server.over.wait), server.process(b"b", offset=1))
    process = box.processes.start("slow")
    with pytest.raises(TimeoutError):
        process.wait(timeout=1)
    assert process.wait().stdout == "ab"


@pytest.mark.timeout(60)
def test_abandoned_output_can_be_collected_in_the_middle_of_another_call(server, box):
    server.on(START, server.process())
    server.on(ATTACH, server.process(b"a", server.over.wait))
    cycle = [box.processes.start("slow").output()]
    cycle.append(cycle)
    assert next(cycle[0]).data == b"a"
    connections = box.client._transport._pool()._transport._pool
    with connections._optional_thread_lock:
        del cycle
        gc.collect()
    wait_for(lambda: not connections.connections, "its connection to be closed")


def test_failing_input_kills_the_command_rather_than_end_its_input(server, box):
    killed = threading.Event()
    server.on(START, server.process(killed.wait, code=137))
    server.on(INPUT, server.reply())
    server.on(SIGNAL, lambda handler: (server.reply()(handler), killed.set()))

    def source():
        yield b"half"
        raise KeyError("the source broke")

    with pytest.raises(KeyError):
        box.run("import", stdin=source())
    assert not any(request.json.get("close") for request in server.saw(INPUT))


def test_followed_events_go_on_from_the_last(server):
    first = server.stream({"event": {"sequence": "4"}}, whole=False)
    server.on("GET /v1/events", first, server.stream({"event": {"sequence": "5"}}))
    assert [event.sequence for event in Client().events(follow=True)] == [4, 5]
    assert [request.query["after"] for request in server.received] == [["0"], ["4"]]


def test_a_watch_admits_a_gap(server, box):
    first = server.stream({}, {"path": "a", "change": "FILE_CHANGE_CREATED"}, whole=False)
    server.on("GET /v1/sandboxes/box1/files/watch", first, server.stream({}))
    with box.files.watch(".") as events:
        assert [event.change for event in events] == ["created", "overflow"]


def test_a_cut_read_starts_again(server, box):
    server.on(READ, server.raw(b"par", whole=False), server.raw(b"whole"))
    assert box.files.read("f") == b"whole"
    with pytest.raises(errors.LimitExceededError):
        box.files.read("f", max_size=4)


def test_a_failed_download_leaves_the_old_file(server, box, tmp_path):
    (tmp_path / "f").write_text("old")
    server.on(STAT, server.reply(info={"type": "FILE_TYPE_FILE"}))
    server.on(READ, server.raw(b"par", whole=False))
    with pytest.raises(errors.UnavailableError):
        box.files.download("f", tmp_path / "f")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]
    server.on(READ, server.raw(b"new"))
    box.files.download("f", tmp_path / "f")
    assert (tmp_path / "f").read_text() == "new"


@pytest.mark.parametrize("content", [{"key": "value"}, Path("local.txt"), None])
def test_what_is_no_content_is_not_written(box, content):
    with pytest.raises(errors.InvalidArgumentError, match=type(content).__name__):
        box.files.write("a", content)


def test_a_write_is_repeated_only_if_its_content_can_be(server, box):
    server.on(WRITE, server.hang_up, server.reply(), server.hang_up, server.reply())
    box.files.write("f", "text")
    with pytest.raises(errors.UnavailableError):
        box.files.write("f", iter([b"once"]))
    assert [request.body for request in server.saw(WRITE)] == [b"text", b"text", b"once"]


def test_an_async_sandbox_outlives_its_event_loop(server):
    server.on(START, server.process(b"hi"))
    box = asyncio.run(AsyncSandbox.create())
    assert asyncio.run(box.run("a")).stdout == "hi"
    assert not box.client._transport._pools


async def cancel_once(server, route, call):
    task = asyncio.create_task(call)
    while not server.saw(route):
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_cancelled_create_leaves_no_sandbox(server):
    server.on(CREATE, lambda _: server.over.wait(), server.sandbox())
    await cancel_once(server, CREATE, AsyncSandbox.create())
    assert len(set(keys(server.saw(CREATE)))) == 1
    assert server.saw(DELETE)


async def test_a_cancelled_run_kills_its_command(server):
    server.on(START, server.process(code=None))
    server.on(ATTACH, server.process(server.over.wait))
    server.on(SIGNAL, server.reply())
    box = await AsyncSandbox.connect("box1")
    await cancel_once(server, ATTACH, box.run("sleep 1d"))
    assert [request.json for request in server.saw(SIGNAL)] == [{"signal": 9}]


def test_a_rate_is_waited_out_if_the_wait_is_short_and_the_call_can_be_sent_again(server, box):
    def limited(seconds):
        return server.error("RATE_LIMITED", retry_after_seconds=seconds)

    server.on(START, limited(1), server.process(b"ran"))
    began = time.monotonic()
    assert box.run("true").stdout == "ran"
    assert time.monotonic() - began >= 1 and len(server.saw(START)) == 2

    server.on(STAT, limited(3600))
    with pytest.raises(errors.RateLimitedError) as refusal:
        box.files.stat("a")
    assert refusal.value.retry_after == 3600 and len(server.saw(STAT)) == 1

    server.on(WRITE, limited(1), server.reply())
    with pytest.raises(errors.RateLimitedError):
        box.files.write("a", iter([b"only once"]))
    assert len(server.saw(WRITE)) == 1


def test_the_logs_of_a_sandbox_repeat_nothing_after_a_cut(server, box):
    def piece(pid, data, offset):
        return {"pid": pid, "event": {"stdout": base64.b64encode(data).decode(), "offset": offset}}

    cut = server.stream(piece(7, b"ab", 2), piece(8, b"x", 1), whole=False)
    again = server.stream(piece(7, b"abc", 3), piece(8, b"x", 1))
    server.on("GET /v1/sandboxes/box1/processes/0/log", cut, again)
    entries = [(entry.pid, entry.data) for entry in box.processes.stream_logs()]
    assert entries == [(7, b"ab"), (8, b"x"), (7, b"c")]
