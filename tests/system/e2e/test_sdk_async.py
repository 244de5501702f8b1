"""What is particular to asyncio. The rest is the code that the blocking SDK is made from."""

import asyncio

import pytest

from caisson import AsyncSandbox


@pytest.fixture(scope="module")
def box(installation):
    shared = asyncio.run(AsyncSandbox.create())
    yield shared
    asyncio.run(shared.delete())


async def test_commands_run_at_the_same_time(box):
    await box.run("mkfifo meeting", check=True)
    reader, writer = await asyncio.gather(box.run("cat meeting"), box.run("echo met > meeting"))
    assert (reader.stdout, writer.exit_code) == ("met\n", 0)


async def test_input_can_answer_output(box):
    heard = asyncio.Queue()

    async def answers():
        yield b"ping\n"
        yield (await heard.get()).upper().encode()

    assert (await box.run("cat", stdin=answers(), on_stdout=heard.put)).stdout == "ping\nPING\n"


async def test_cancelling_a_command_kills_it(box):
    started = asyncio.Event()
    script = "echo started; sleep 601"
    task = asyncio.create_task(box.run(script, on_stdout=lambda _: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    (found,) = [each for each in await box.processes.list() if script in each.argv]
    process = await box.processes.attach(found.pid)
    assert (await process.wait(timeout=120)).signal == 9


async def test_a_wait_can_time_out(box):
    process = await box.processes.start("cat", open_stdin=True)
    with pytest.raises(TimeoutError):
        await process.wait(timeout=0.5)
    await process.feed("done")
    assert (await process.wait()).stdout == "done"


async def test_files(box, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("one")
    await box.files.upload(tmp_path / "in", "tree")
    async with box.files.watch("tree") as events:
        await box.files.mkdir("tree/made")
        assert (await anext(events)).path == "made"
    assert b"".join([chunk async for chunk in box.files.stream("tree/a")]) == b"one"
    await box.files.download("tree", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a", "made"]


async def test_events_are_followed_to_the_end_of_a_block(installation):
    async def until_deleted(events):
        async for event in events:
            if event.state == "deleted":
                await events.aclose()
                return event
        raise AssertionError("the stream ended")

    async with await AsyncSandbox.create() as box:
        follower = asyncio.create_task(until_deleted(box.events(follow=True)))
        assert box.id in [each.id for each in await AsyncSandbox.list()]
    assert (await follower).sandbox_id == box.id
