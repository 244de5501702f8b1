"""No output is lost, and no command waits for a reader or is run twice."""

import pytest

from tests.support.e2b_clients.running import scenario
from tests.support.size import only_full
from tests.system.e2b.test_commands import envelope, start, unpacked


@pytest.mark.clients("new-sync")
@scenario
async def test_a_filter_is_waited_for_and_a_background_job_is_not(e2b, sandbox_id):
    run = (await e2b.Sandbox.connect(sandbox_id)).commands.run
    assert (await run("exec > >(tee /tmp/log) 2>&1; echo one")).stdout == "one\n"
    assert (await run("sleep 300 & echo hi")).stdout == "hi\n"


@pytest.mark.clients("new-async")
@scenario
async def test_connecting_gives_what_was_printed_with_no_one_connected(e2b, sandbox_id):
    commands = (await e2b.Sandbox.connect(sandbox_id)).commands
    script = "echo seen; read; echo missed; touch /tmp/printed; read; echo new"
    handle = await commands.run(script, background=True, stdin=True, timeout=0)
    while not handle.stdout:
        await e2b.sleep(0.1)
    await handle.disconnect()
    await commands.run("true")
    await commands.send_stdin(handle.pid, "\n")
    await commands.run("until [ -e /tmp/printed ]; do sleep 0.2; done")
    joined = await commands.connect(handle.pid)
    await commands.send_stdin(handle.pid, "\n")
    assert (await joined.wait()).stdout == "missed\nnew\n"


@only_full
@pytest.mark.clients("new-sync")
@scenario
async def test_a_background_handle_that_is_never_read_holds_nothing_up(e2b, sandbox_id):
    commands = (await e2b.Sandbox.connect(sandbox_id)).commands
    handle = await commands.run("head -c 60M /dev/zero; touch /tmp/all", background=True, timeout=0)
    await commands.run("until [ -e /tmp/all ]; do sleep 0.5; done", timeout=240)
    await handle.disconnect()


@only_full
@pytest.mark.clients("new-async")
@scenario
async def test_200_commands_at_once(e2b, sandbox_id):
    import asyncio

    run = (await e2b.Sandbox.connect(sandbox_id)).commands.run
    calls = (run(f"echo {n}", timeout=0, request_timeout=400) for n in range(200))
    assert [each.stdout for each in await asyncio.gather(*calls)] == [f"{n}\n" for n in range(200)]


@only_full
def test_a_command_outlasts_a_restart_of_the_vmm(inside, installation):
    body = envelope(start("sleep 3; echo done"))
    headers = {"content-type": "application/connect+json"}
    with inside(
        "POST", "/process.Process/Start", content=body, headers=headers, stream=True
    ) as reply:
        chunks = reply.iter_bytes()
        first = next(chunks)
        installation.kill("vmm")
        events = list(unpacked(first + b"".join(chunks)))
    assert [next(iter(each["event"])) for each in events[:-1]] == ["start", "data", "end"]
    assert events[-1] == {}
