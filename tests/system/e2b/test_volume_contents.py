"""A volume's files, through a keeper and through a sandbox that has the volume."""

import io
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.e2b_clients.running import scenario
from tests.support.installation import wait_for


@pytest.fixture
def name():
    return uuid.uuid4().hex


def new_volume(http):
    """Gives its id, and a function that calls its routes with its token."""
    made = http.post("/volumes", json={"name": uuid.uuid4().hex}).raise_for_status().json()

    def request(method, route, path, volume_id=made["volumeID"], content=None, **query):
        return http.request(
            method,
            f"/volumecontent/{volume_id}/{route}",
            params={"path": path, **query},
            content=content,
            headers={"authorization": f"Bearer {made['token']}"},
        )

    return made["volumeID"], request


@pytest.mark.clients("old-sync", "new-async")
@scenario
async def test_a_volume_is_shared_with_a_sandbox_and_outlives_it(e2b, name):
    volume = await e2b.Volume.create(name)
    data = random.Random(0).randbytes(600_000)
    await volume.write_file("/before", io.BytesIO(data))

    box = await e2b.Sandbox.create(volume_mounts={"/data": name})
    await box.commands.run("cat before >> copy; ln -s /etc/passwd link", cwd="/data")
    made = await volume.make_dir("/a/b", force=True, mode=0o700)
    assert (made.path, made.type.value, made.mode, made.uid) == ("/a/b", "directory", 0o700, 1000)
    written = await volume.write_file("/a/b/c", "one", uid=7, gid=8, mode=0o600)
    assert (written.name, written.size, written.uid, written.gid) == ("c", 3, 7, 8)
    with pytest.raises(e2b.VolumeException):
        await volume.write_file("/a/b/c", "two")
    with pytest.raises(e2b.VolumeException):
        await volume.make_dir("/a/b")
    await volume.write_file("/a/b/c", "three", force=True)
    assert await box.files.read("/data/a/b/c") == "three"
    changed = await volume.update_metadata("/a/b/c", mode=0o755)
    assert (changed.mode, changed.uid) == (0o755, 7)
    assert [each.name for each in await volume.list("/", depth=2)] == [
        *("a", "b", "before", "copy", "link")
    ]
    assert (await volume.get_info("/link")).target == "/etc/passwd"
    assert "root:" in await box.files.read("/data/link")
    for path in ("/link", "/../etc/passwd"):
        with pytest.raises(e2b.NotFoundException):
            await volume.read_file(path)
    await volume.remove("/a")
    assert not await volume.exists("/a")
    with pytest.raises(e2b.NotFoundException):
        await volume.make_dir("/a/b")
    await box.kill()

    assert await volume.read_file("/copy", format="bytes") == data
    assert await e2b.Volume.destroy(volume.volume_id)


def test_javascript_volumes(javascript, name):
    javascript(
        """
        const volume = await e2b.Volume.create(name);
        assert.deepEqual(await volume.list('/'), []);
        assert.equal((await volume.writeFile('/é', 'text')).size, 4);
        assert.equal(await volume.readFile('/é'), 'text');
        assert.equal(await e2b.Volume.destroy(volume.volumeId), true);
        """,
        name=name,
    )


def test_writes_at_once_all_land_and_leave_no_sandbox(http, installation):
    volume_id, request = new_volume(http)

    def write(number):
        with installation.entered():
            return request("PUT", "file", f"/{number}", content=b"x" * number).status_code

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(8))) == [201] * 8
    assert [each["size"] for each in request("GET", "dir", "/").json()] == list(range(8))
    keepers = http.get("/v1/sandboxes", params={"labels": f"caisson.volume-keeper={volume_id}"})
    assert keepers.json()["sandboxes"] == []


def read_as_stored(http, volume_id, path):
    """Through a new reader, which gets the volume from the store."""
    mount = {"volume": volume_id, "path": "/data", "read_only": True}
    made = http.post("/v1/sandboxes", json={"volumes": [mount]}).raise_for_status()
    url = f"/v1/sandboxes/{made.json()['sandbox']['id']}"
    try:
        return http.get(f"{url}/files/content", params={"path": f"/data{path}"}).content
    finally:
        http.delete(url).raise_for_status()


def test_a_write_through_a_users_sandbox_is_stored_when_it_returns(http):
    volume_id, request = new_volume(http)
    made = http.post("/v1/sandboxes", json={"volumes": [{"volume": volume_id, "path": "/data"}]})
    assert request("PUT", "file", "/a", content=b"kept").status_code == 201
    assert read_as_stored(http, volume_id, "/a") == b"kept"
    http.delete(f"/v1/sandboxes/{made.json()['sandbox']['id']}").raise_for_status()


def test_a_write_is_stored_when_it_returns_though_another_goes_on(http, installation):
    volume_id, request = new_volume(http)
    finish = threading.Event()

    def slowly():
        yield b"sl"
        finish.wait()
        yield b"ow"

    def write():
        with installation.entered():
            return request("PUT", "file", "/slow", content=slowly()).status_code

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(write)
        try:
            url = f"/v1/volumes/{volume_id}"
            wait_for(lambda: http.get(url).json()["volume"].get("writer_id"), "its keeper")
            assert request("PUT", "file", "/quick", content=b"quick").status_code == 201
            assert read_as_stored(http, volume_id, "/quick") == b"quick"
        finally:
            finish.set()
        assert slow.result() == 201


def test_a_download_neither_blocks_a_write_nor_hides_it_from_later_reads(http):
    volume_id, request = new_volume(http)
    request("PUT", "file", "/big", content=bytes(24 << 20)).raise_for_status()
    token = http.get(f"/volumes/{volume_id}").json()["token"]
    url, headers = (
        f"/volumecontent/{volume_id}/file?path=/big",
        {"authorization": f"Bearer {token}"},
    )
    with http.stream("GET", url, headers=headers) as download:
        assert request("PUT", "file", "/new", content=b"new").status_code == 201
        assert http.get(f"/v1/volumes/{volume_id}").json()["volume"]["reader_ids"]
        assert request("GET", "file", "/new").content == b"new"
        assert len(download.read()) == 24 << 20


def test_a_token_is_for_one_volume_and_dies_with_it(http):
    (volume_id, request), (other_id, _) = new_volume(http), new_volume(http)
    assert request("GET", "path", "/", volume_id=other_id).status_code == 401
    assert http.get(f"/volumecontent/{volume_id}/path?path=/").status_code == 401
    assert request("DELETE", "path", "/a/..").status_code == 400
    http.delete(f"/volumes/{volume_id}").raise_for_status()
    http.post("/volumes", json={"name": volume_id}).raise_for_status()
    assert request("GET", "path", "/").status_code == 404
