"""Timeouts, pausing, snapshots and forks."""

import time
import uuid

import pytest

from tests.support.e2b_clients.running import scenario

BOOT_ID = "/proc/sys/kernel/random/boot_id"


async def state_after_timeout(e2b, box):
    await box.set_timeout(0)
    for _ in range(600):
        try:
            if (state := (await box.get_info()).state) != "running":
                return state
        except e2b.SandboxNotFoundException:
            return "gone"
        time.sleep(0.5)
    return "running"


@pytest.mark.clients("old-sync", "new-async")
@scenario
async def test_pause_keeps_processes_and_only_connect_ends_it(e2b):
    box = await e2b.Sandbox.create()
    sleeper = await box.commands.run("sleep 1000", background=True, timeout=0)
    await sleeper.disconnect()
    await box.pause()
    assert not await box.is_running()
    with pytest.raises(e2b.TimeoutException):
        await box.commands.run("true")
    assert (await box.get_info()).state == "paused"
    assert await e2b.Sandbox.pause(box.sandbox_id) in (False, box.sandbox_id)
    await box.connect(timeout=900)
    assert sleeper.pid in [process.pid for process in await box.commands.list()]
    assert 600 < (await box.get_info()).end_at.timestamp() - time.time() <= 900
    assert await state_after_timeout(e2b, box) == "gone"
    assert not await box.is_running()


@pytest.mark.clients("old-async")
@scenario
async def test_auto_pause_and_auto_resume(e2b):
    box = await e2b.Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    boot = await box.files.read(BOOT_ID)
    assert await state_after_timeout(e2b, box) == "paused"
    assert await box.files.read(BOOT_ID) == boot
    info = await box.get_info()
    assert info.lifecycle == {"on_timeout": "pause", "auto_resume": True}
    assert info.state == "running" and info.end_at.timestamp() > time.time() + 60
    await box.kill()


@pytest.mark.clients("new-sync")
@scenario
async def test_a_pause_without_memory_keeps_files_and_boots_afresh(e2b):
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}, "paused_retention": 3600}
    box = await e2b.Sandbox.create(lifecycle=lifecycle)
    await box.files.write("kept", "never flushed by the user")
    boot = await box.files.read(BOOT_ID)
    assert await state_after_timeout(e2b, box) == "paused"
    assert 3000 < (await box.get_info()).paused_expires_at.timestamp() - time.time() <= 3600
    await box.connect(request_timeout=300)
    assert await box.files.read("kept") == "never flushed by the user"
    assert await box.files.read(BOOT_ID) != boot
    assert (await box.get_info()).paused_expires_at is None
    await box.kill()


@pytest.mark.clients("old-sync")
@scenario
async def test_a_snapshot_is_a_template_that_outlives_its_source(e2b):
    box = await e2b.Sandbox.create(envs={"KEPT": "too"})
    await box.files.write("note", "from the source")
    snapshot = await box.create_snapshot()
    found = await e2b.Sandbox.list_snapshots(sandbox_id=box.sandbox_id).next_items()
    assert [each.snapshot_id for each in found] == [snapshot.snapshot_id]
    await box.kill()
    copy = await e2b.Sandbox.create(snapshot.snapshot_id)
    assert await e2b.Sandbox.delete_snapshot(snapshot.snapshot_id) is True
    assert (await copy.commands.run("cat note; echo , $KEPT")).stdout == "from the source, too\n"
    await copy.kill()


@pytest.mark.clients("new-async")
@scenario
async def test_a_name_moves_to_the_newest_snapshot(e2b, sandbox_id):
    name = f"s-{uuid.uuid4()}"
    taken = [await e2b.Sandbox.create_snapshot(sandbox_id, name, mode="filesystem") for _ in "ab"]
    assert await e2b.Sandbox.list_snapshots(name=name).next_items() == taken[1:]
    for snapshot in taken:
        assert await e2b.Sandbox.delete_snapshot(snapshot.snapshot_id) is True


def test_a_fork_has_tokens_of_its_own_that_outlast_restarts(installation, http, sandbox_id):
    def tokens(handle):
        return handle["envdAccessToken"], handle["trafficAccessToken"]

    parent = tokens(http.post(f"/sandboxes/{sandbox_id}/connect").json())
    (forked,) = http.post(f"/sandboxes/{sandbox_id}/fork", json={"timeout": 700}).json()
    fork, path = tokens(forked["sandbox"]), f"/sandboxes/{forked['sandbox']['sandboxID']}"
    assert len({*parent, *fork}) == 4
    assert http.get(f"/v1{path}").json()["sandbox"]["timers"]["timeout_seconds"] == 700
    for name in ("vault", "api"):
        installation.kill(name)
    for name in ("vault", "api"):
        installation.wait_ready(name)
    assert tokens(http.post(f"{path}/connect").json()) == fork
    assert http.delete(path).status_code == 204
    assert not any(token in installation.log("api") for token in (*parent, *fork))


def test_the_javascript_sdk(javascript):
    javascript("""
        const { Sandbox } = e2b;
        const metadata = { "java script": `${Math.random()}&=` };
        const box = await Sandbox.create({ metadata, timeoutMs: 900_000 });
        await box.files.write("note", "before the fork");
        const [fork] = await box.fork();
        assert.equal(await box.pause(), true);
        assert.equal(await box.pause(), false);
        const paused = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
        assert.deepEqual(paused.map((info) => info.sandboxId), [box.sandboxId]);
        const again = await Sandbox.connect(fork.sandboxId);
        assert.equal(await again.files.read("note"), "before the fork");
        assert.ok((await again.getMetrics()).at(-1).memTotal > 0);
        for (const each of [box, fork]) assert.equal(await Sandbox.kill(each.sandboxId), true);
        await assert.rejects(box.getInfo(), e2b.SandboxNotFoundError);
        await assert.rejects(Sandbox.create({ apiKey: "e2b_00" }), e2b.AuthenticationError);
    """)
