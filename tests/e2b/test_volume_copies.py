"""Snapshots and forks of a sandbox that has a volume."""

import uuid

import pytest

from tests.support.e2b_clients.running import scenario


@pytest.mark.clients("new-async")
@scenario
async def test_only_the_original_writes_the_volume(e2b):
    name = uuid.uuid4().hex
    volume = await e2b.Volume.create(name)
    box = await e2b.Sandbox.create(volume_mounts={"/data": name})
    await box.files.write("/data/f", "then")
    snapshot = await box.create_snapshot()
    (fork,) = await box.fork()
    assert await fork.files.read("/data/f") == "then"
    assert len((await box.get_info()).volume_mounts) == 1
    assert not (await fork.get_info()).volume_mounts
    await box.files.write("/data/f", "now")
    await fork.files.write("/data/f", "the fork's")
    await fork.kill()
    assert await volume.read_file("/f") == "now"
    await box.kill()

    with pytest.raises(e2b.SandboxException, match="its own copy"):
        await e2b.Sandbox.create(snapshot.snapshot_id, volume_mounts={"/data": name})
    assert await e2b.Volume.destroy(volume.volume_id)
    copy = await e2b.Sandbox.create(snapshot.snapshot_id)
    assert await copy.files.read("/data/f") == "then"
    await copy.kill()
    await e2b.Sandbox.delete_snapshot(snapshot.snapshot_id)
