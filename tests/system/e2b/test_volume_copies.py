"""Snapshots and forks of a sandbox that has a volume."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.e2b_clients.running import scenario
from tests.system.e2b.test_volume_contents import new_volume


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


def test_a_write_that_is_undone_before_its_save_is_not_acknowledged(http, installation):
    volume_id, request = new_volume(http)
    made = http.post("/v1/sandboxes", json={"volumes": [{"volume": volume_id, "path": "/data"}]})
    url = f"/v1/sandboxes/{made.json()['sandbox']['id']}"

    def write(path):
        with installation.entered():
            return request("PUT", "file", path, content=b"x").status_code

    def write_across(path, move):
        with ThreadPoolExecutor() as pool, installation.failpoint("api.volume.written") as written:
            status = pool.submit(write, path)
            written.wait()
            move().raise_for_status()
        return status.result()

    http.post(f"{url}/snapshots", json={"temporary": True}).raise_for_status()
    assert write_across("/undone", lambda: http.post(f"{url}/rollback", json={})) == 409
    assert write_across("/kept", lambda: http.post(f"{url}/suspend", json={})) == 201
    discard = {"discard_volume_changes": "true"}
    assert write_across("/discarded", lambda: http.delete(url, params=discard)) == 409
    assert [each["name"] for each in request("GET", "dir", "/").json()] == ["kept"]
