"""Commands and terminals."""

import base64
import json
import struct
from functools import partial

import pytest

from tests.support.e2b_clients.running import scenario
from tests.support.installation import wait_for

two_clients = pytest.mark.clients("old-sync", "new-async")
other_two_clients = pytest.mark.clients("old-async", "new-sync")


def envelope(document):
    payload = json.dumps(document).encode()
    return struct.pack(">BI", 0, len(payload)) + payload


def unpacked(body):
    while body:
        end = 5 + int.from_bytes(body[1:5])
        yield json.loads(body[5:end])
        body = body[end:]


def stream(inside, method, *requests, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = inside(
        "POST",
        f"/process.Process/{method}",
        content=b"".join(map(envelope, requests)),
        headers={"content-type": "application/connect+json", **headers},
    )
    return list(unpacked(reply.raise_for_status().content))


def start(script, **fields):
    return {"process": {"cmd": "sh", "args": ["-c", script]}, **fields}


@scenario
async def test_a_command_gives_its_output_and_its_ending(e2b, sandbox_id):
    run = (await e2b.Sandbox.connect(sandbox_id)).commands.run
    result = await run("echo $A $USER $PWD; echo é >&2", envs={"A": "b"}, cwd="/tmp")
    assert (result.stdout, result.stderr, result.exit_code) == ("b user /tmp\n", "é\n", 0)
    with pytest.raises(e2b.CommandExitException) as failure:
        await run("echo $USER; exit 3", user="root")
    assert (failure.value.stdout, failure.value.error) == ("root\n", "exit status 3")
    with pytest.raises(e2b.AuthenticationException, match="nemo"):
        await run("true", user="nemo")
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        await run("true", cwd="/missing")


@scenario
async def test_a_background_command_is_listed_fed_joined_and_killed(e2b, sandbox_id):
    commands = (await e2b.Sandbox.connect(sandbox_id)).commands
    cat = await commands.run("cat", background=True, stdin=True, envs={"A": "b"})
    (listed,) = [each for each in await commands.list() if each.pid == cat.pid]
    assert (listed.cmd, listed.args, listed.envs["A"]) == ("/bin/bash", ["-l", "-c", "cat"], "b")
    joined = await commands.connect(cat.pid)
    await commands.send_stdin(cat.pid, "hello")
    if not e2b.is_old:
        await commands.close_stdin(cat.pid)
        assert (await joined.wait()).stdout == (await cat.wait()).stdout == "hello"
    else:
        assert await commands.kill(cat.pid)
        for handle in (cat, joined):
            with pytest.raises(e2b.CommandExitException) as failure:
                await handle.wait()
            assert (failure.value.exit_code, failure.value.error) == (-1, "signal: killed")
    assert cat.pid not in [each.pid for each in await commands.list()]
    assert not await commands.kill(cat.pid)
    with pytest.raises(e2b.NotFoundException):
        await commands.connect(cat.pid)
    with pytest.raises(e2b.NotFoundException):
        await commands.send_stdin(cat.pid, "late")


@two_clients
@scenario
async def test_a_timeout_raises_and_ends_the_process(e2b, sandbox_id):
    commands = (await e2b.Sandbox.connect(sandbox_id)).commands
    with pytest.raises(e2b.TimeoutException):
        await commands.run("sleep 7777", timeout=1)
    for _ in range(600):
        if not [each for each in await commands.list() if "sleep 7777" in each.args]:
            return
        await e2b.sleep(0.1)
    pytest.fail("it still runs")


@pytest.mark.clients("old-sync")
@scenario
async def test_no_character_is_split_and_no_output_is_lost(e2b, sandbox_id):
    run = (await e2b.Sandbox.connect(sandbox_id)).commands.run
    assert (await run(r"printf '\342\202'; sleep 0.3; printf '\254\342'")).stdout == "€\ufffd"
    assert (await run("yes €€€ | head -c 5000000", timeout=0)).stdout == "€€€\n" * 500_000


@pytest.mark.clients("new-sync")
@scenario
async def test_a_command_goes_on_with_no_reader(e2b, sandbox_id):
    commands = (await e2b.Sandbox.connect(sandbox_id)).commands
    script = "read; head -c 6M /dev/zero; touch /tmp/poured"
    handle = await commands.run(script, background=True, stdin=True, timeout=0)
    await handle.disconnect()
    await commands.send_stdin(handle.pid, "\n")
    await commands.run("until [ -e /tmp/poured ]; do sleep 0.2; done", timeout=240)


@other_two_clients
@scenario
async def test_a_terminal_is_resized_and_typed_into(e2b, sandbox_id):
    pty = (await e2b.Sandbox.connect(sandbox_id)).pty
    seen = bytearray()
    callback = {"on_data": seen.extend} if e2b.is_async else {}
    terminal = await pty.create(e2b.PtySize(rows=24, cols=80), **callback)
    await pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=101))
    await pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait(**({} if e2b.is_async else {"on_pty": seen.extend}))
    assert b"31 101" in seen


@two_clients
@scenario
async def test_a_killed_sandbox_ends_its_commands_and_is_not_running(e2b):
    box = await e2b.Sandbox.create()
    assert await box.is_running()
    handle = await box.commands.run("sleep 600", background=True)
    await box.kill()
    with pytest.raises(e2b.TimeoutException, match="sandbox was killed"):
        await handle.wait()
    assert not await box.is_running()
    for call in (box.commands.run, box.files.read, box.files.exists, partial(box.files.write, "a")):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            await call("true")


def test_javascript_commands(javascript, sandbox_id):
    javascript(
        """
        const box = await e2b.Sandbox.connect(id);
        assert.equal(await box.isRunning(), true);
        assert.equal((await box.commands.run('echo $A', {envs: {A: 'é'}})).stdout, 'é\\n');
        await assert.rejects(box.commands.run('exit 3'), {exitCode: 3});
        await assert.rejects(box.commands.run('sleep 60', {timeoutMs: 1000}), e2b.TimeoutError);
        const cat = await box.commands.run('cat', {background: true, stdin: true});
        await box.commands.sendStdin(cat.pid, 'hello');
        await box.commands.closeStdin(cat.pid);
        assert.equal((await cat.wait()).stdout, 'hello');
        assert.equal(await box.commands.kill(cat.pid), false);
        let seen = '';
        const onData = (data) => { seen += Buffer.from(data) };
        const terminal = await box.pty.create({cols: 101, rows: 31, onData});
        await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\\n'));
        await terminal.wait();
        assert.match(seen, /31 101/);
        """,
        id=sandbox_id,
    )


def test_a_quiet_stream_is_kept_alive(inside):
    events = stream(inside, "Start", start("sleep 3"), keepalive_ping_interval="1")
    assert "start" in events[0]["event"]
    assert {"event": {"keepalive": {}}} in events
    assert events[-1] == {}


def test_input_is_streamed_to_a_process_named_by_its_tag(inside):
    body = envelope(start("head -c 4 > streamed", tag="mine"))
    headers = {"content-type": "application/connect+json"}
    with inside("POST", "/process.Process/Start", content=body, headers=headers, stream=True):
        pass
    data = [
        {"data": {"input": {"stdin": base64.b64encode(part).decode()}}}
        for part in (b"\xff\xfe", b"ab")
    ]
    assert stream(inside, "StreamInput", {"start": {"process": {"tag": "mine"}}}, *data) == [{}, {}]
    read = partial(inside, "GET", "/files", params={"path": "streamed"})
    wait_for(lambda: read().content == b"\xff\xfeab", "the input to arrive")


@pytest.mark.parametrize(
    ("requests", "headers", "cause"),
    [
        ([], {}, "one whole message"),
        ([start("true"), start("true")], {}, "one whole message"),
        ([start("true", nice=1)], {}, "option nice"),
        ([start("a\0b")], {}, "argv"),
        ([start("true", pty={"size": {"cols": 2**40}})], {}, "cols"),
        ([start("true")], {"connect_timeout_ms": "soon"}, "connect-timeout-ms"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(inside, requests, headers, cause):
    (end,) = stream(inside, "Start", *requests, **headers)
    assert end["error"]["code"] == "invalid_argument"
    assert cause in end["error"]["message"]


@pytest.mark.parametrize(
    "headers", [{"x-access-token": ""}, {"x-access-token": "a_1b"}, {"e2b-sandbox-id": "other"}]
)
def test_only_the_sandboxs_own_token_is_taken(inside, headers):
    for method, path, body in (
        ("GET", "/health", None),
        ("GET", "/files?path=/etc/passwd", None),
        ("POST", "/process.Process/List", {}),
    ):
        assert inside(method, path, json=body).is_success
        assert inside(method, path, json=body, headers=headers).status_code == 401
