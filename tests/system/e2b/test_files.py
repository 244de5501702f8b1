"""Files, watches and signed URLs."""

import gzip
import io
import random
import re
import uuid
from pathlib import Path

import httpx
import pytest

from tests.support.e2b_clients.running import scenario

OCTETS = {"content-type": "application/octet-stream"}
NAMES = ['say "hi".txt', "a\\b", "two\\\\", "new\nline\r", "a\tb", "é 日本", "a%20b 5%", 'a"; b="c']


@pytest.fixture
def folder():
    return uuid.uuid4().hex


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


@scenario
async def test_files_are_written_read_listed_moved_and_removed(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files
    data = random.Random(0).randbytes(700_000)
    written = await files.write(f"{folder}/deep/é b", io.BytesIO(data))
    assert (written.name, written.path) == ("é b", f"/home/user/{folder}/deep/é b")
    assert await files.read(written.path, format="bytes") == data
    await files.write_files([{"path": f"{folder}/{name}", "data": name} for name in ("a", "z;z")])
    await files.write(f"{folder}/empty", "")
    assert await files.read(f"{folder}/empty") == ""
    assert await files.make_dir(f"{folder}/made")
    assert not await files.make_dir(f"{folder}/made")
    assert await files.list(f"{folder}/made") == []

    info = await files.rename(f"{folder}/a", f"{folder}/made/b")
    assert (info.size, info.mode, info.permissions, info.owner) == (1, 0o644, "-rw-r--r--", "user")
    listed = [(each.name, each.type.value) for each in await files.list(folder, depth=2)]
    assert [name for name, _ in listed] == ["deep", "é b", "empty", "made", "b", "z;z"]
    assert [name for name, kind in listed if kind == "dir"] == ["deep", "made"]

    for call, path, words in (
        (files.read, folder, "is a directory"),
        (files.make_dir, info.path, "already exists"),
    ):
        with pytest.raises(e2b.InvalidArgumentException, match=words):
            await call(path)
    with pytest.raises(e2b.AuthenticationException):
        await files.read(info.path, user="nemo")
    await files.remove(folder)
    await files.remove(folder)
    assert not await files.exists(folder)
    for call in (files.read, files.list, files.get_info):
        with pytest.raises(e2b.FileNotFoundException):
            await call(folder)


@pytest.mark.clients("old-sync", "new-async")
@scenario
async def test_names_arrive_as_they_are(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files
    await files.write_files([{"path": f"{folder}/{name}", "data": name} for name in NAMES])
    await files.write(f"{folder}/%22", "")
    assert {each.name for each in await files.list(folder)} == {*NAMES, "%22"}


def test_errors_have_envds_codes_and_words(inside, folder):
    at = f"/tmp/{folder}"
    for path in (f"{at}/file", f"{at}/full/file"):
        inside("POST", "/files", params={"path": path}, headers=OCTETS).raise_for_status()
    for method, name, code, words in [
        ("GET", "full", 400, "path '{}' is a directory"),
        ("GET", "none", 404, "path '{}' does not exist"),
        ("GET", "file/a", 500, "{}': not a directory"),
        ("POST", "full", 400, "path is a directory: {}"),
        ("POST", "file/a", 500, "path is a file"),
        ("Stat", "none", "not_found", "{}: no such file or directory"),
        ("ListDir", "none", "not_found", "path not found"),
        ("ListDir", "file", "invalid_argument", "path is not a directory: {}"),
        ("MakeDir", "full", "already_exists", "directory already exists: {}"),
        ("MakeDir", "file", "invalid_argument", "already exists but it is not a directory: {}"),
        ("MakeDir", "file/a", "internal", "{}: not a directory"),
        ("Move", "none", "not_found", "source file not found"),
        ("Move", "file", "internal", "file exists"),
        ("Remove", "file/a", "internal", "{}: not a directory"),
        ("CreateWatcher", "none", "not_found", "path {} not found"),
        ("CreateWatcher", "file", "invalid_argument", "path {} not a directory"),
    ]:
        path = f"{at}/{name}"
        if method.isupper():
            reply = inside(method, "/files", params={"path": path}, headers=OCTETS)
        else:
            body = (
                {"source": path, "destination": f"{at}/full"}
                if method == "Move"
                else {"path": path}
            )
            reply = inside("POST", f"/filesystem.Filesystem/{method}", json=body)
        error = reply.json()
        assert error["code"] == code and words.format(path) in error["message"], (method, error)


@pytest.mark.clients("new-sync")
@scenario
async def test_an_upload_is_on_the_disk_when_it_returns_and_is_synced_once(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files

    async def writes_and_flushes():
        fields = (await files.read("/sys/block/vdc/stat")).split()
        return int(fields[6]) * 512, int(fields[15])

    for count in (1, 40):
        before = await writes_and_flushes()
        data = "x" * (2_000_000 // count)
        await files.write_files(
            [{"path": f"{folder}/{count}/{n}", "data": data} for n in range(count)]
        )
        after = await writes_and_flushes()
        assert after[0] - before[0] >= 2_000_000
        assert 0 < after[1] - before[1] < 20


@pytest.mark.clients("old-sync", "new-async")
@scenario
async def test_any_path_is_writable_and_links_are_resolved(e2b, sandbox_id, folder):
    box = await e2b.Sandbox.connect(sandbox_id)
    await box.files.write(f"/{folder}/file", "old")
    await box.commands.run("ln file hard; ln -s file soft; ln -s nowhere lost", cwd=f"/{folder}")
    await box.files.write(f"/{folder}/file", "new")
    assert await box.files.read(f"/{folder}/hard") == "new"
    listed = {each.name: each for each in await box.files.list(f"/{folder}")}
    assert listed["soft"].symlink_target == f"/{folder}/file"
    assert (await box.files.write(folder, "", user="root")).path == f"/root/{folder}"
    assert (await box.files.get_info(f"/root/{folder}")).owner == "root"


@pytest.mark.clients("new-sync", "new-async")
@scenario
async def test_metadata_and_gzip(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files
    metadata = {"author": "a=b", "long": "x" * 3900}
    written = await files.write(folder, "text" * 100_000, gzip=True, metadata=metadata)
    assert written.metadata == (await files.get_info(folder)).metadata == metadata
    with pytest.raises(e2b.InvalidArgumentException):
        await files.write(folder, "lost", metadata={"long": "x" * 5000})
    assert await files.read(folder, gzip=True) == "text" * 100_000
    await files.write(folder, "plain")
    assert (await files.get_info(folder)).metadata is None


@pytest.mark.clients("old-sync", "new-sync")
@scenario
async def test_a_polled_watch_has_each_change_by_the_next_poll(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files
    with pytest.raises(e2b.FileNotFoundException):
        await files.watch_dir(folder)
    await files.make_dir(f"{folder}/sub")
    options = {} if e2b.is_old else {"include_entry": True}
    watch = await files.watch_dir(folder, recursive=True, **options)
    await files.write(f"{folder}/sub/a", "text")
    events = await watch.get_new_events()
    assert [(each.name, each.type.value) for each in events] == [
        ("sub/a", kind) for kind in ("create", "chmod", "write")
    ]
    assert e2b.is_old or events[-1].entry.size == 4
    await files.write(f"{folder}/new/b", "text")
    assert ("new/b", "write") in [(e.name, e.type.value) for e in await watch.get_new_events()]
    assert await watch.get_new_events() == []
    await watch.stop()


@pytest.mark.clients("old-async", "new-async")
@scenario
async def test_a_streamed_watch(e2b, sandbox_id, folder):
    files = (await e2b.Sandbox.connect(sandbox_id)).files
    await files.write(f"{folder}/a", "old")
    events = []
    with pytest.raises(e2b.InvalidArgumentException):
        await files.watch_dir(f"{folder}/a", on_event=events.append)
    watch = await files.watch_dir(folder, on_event=events.append, timeout=0)
    await files.write(f"{folder}/a", "new")
    await files.remove(f"{folder}/a")
    for _ in range(600):
        if events and events[-1].type.value == "remove":
            break
        await e2b.sleep(0.1)
    assert {each.type.value for each in events} == {"chmod", "write", "remove"}
    await watch.stop()


@pytest.mark.clients("old-sync", "new-sync")
@scenario
async def test_a_signed_url_allows_one_operation_on_one_path(e2b, sandbox_id, folder):
    box = await e2b.Sandbox.connect(sandbox_id)
    path = f"{folder}/a+b é"
    up, down = box.upload_url(path), box.download_url(path, "user", 600)
    httpx.post(up, files={"file": ("/tmp/ignored", b"<script>")}).raise_for_status()
    reply = httpx.get(down)
    assert (reply.text, reply.headers["content-type"]) == ("<script>", "application/octet-stream")
    assert httpx.get(up).status_code == 401
    assert httpx.post(down, files={"file": b""}).status_code == 401
    for altered in (
        down.replace(folder, "other"),
        down.replace("username=user", "username=root"),
        re.sub(r"&signature_expiration=\d+", "", down),
    ):
        assert altered != down
        assert httpx.get(altered).status_code == 401
    expired = httpx.get(box.download_url(path, use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_javascript_files(javascript, sandbox_id, folder):
    javascript(
        """
        const box = await e2b.Sandbox.connect(id);
        const files = box.files;
        assert.equal(await files.makeDir(folder), true);
        let heard;
        const event = new Promise((resolve) => { heard = resolve });
        const watch = await files.watchDir(folder, heard);
        await files.write(['a', 'é/b'].map((name) => ({path: `${folder}/${name}`, data: name})));
        assert.equal((await event).name, 'a');
        await watch.stop();
        await files.write(`${folder}/c`, 'text', {gzip: true, metadata: {key: 'value'}});
        await files.write(`${folder}/d`, '');
        assert.equal(await files.read(`${folder}/d`), '');
        assert.deepEqual((await files.getInfo(`${folder}/c`)).metadata, {key: 'value'});
        assert.deepEqual((await files.list(folder)).map((e) => e.name), ['a', 'c', 'd', 'é']);
        assert.equal(await (await fetch(await box.downloadUrl(`${folder}/é/b`))).text(), 'é/b');
        await files.write(names.map((name) => ({path: `${folder}/odd/${name}`, data: name})));
        const odd = await files.list(`${folder}/odd`);
        assert.deepEqual(odd.map((e) => e.name).sort(), names.sort());
        await files.remove(folder);
        await assert.rejects(files.read(`${folder}/c`), e2b.FileNotFoundError);
        """,
        id=sandbox_id,
        folder=folder,
        names=NAMES,
    )


def test_a_long_listing_is_whole(inside):
    reply = inside("POST", "/filesystem.Filesystem/ListDir", json={"path": "/usr", "depth": 3})
    paths = [entry["path"] for entry in reply.json()["entries"]]
    assert len(paths) > 1024
    assert paths == sorted(paths, key=lambda path: path.split("/"))


@pytest.mark.parametrize(
    ("headers", "body", "cause"),
    [
        (OCTETS | {"content-encoding": "gzip"}, gzip.compress(b"new")[:-1], "cut short"),
        (OCTETS | {"content-encoding": "gzip"}, b"plain text", "not gzip"),
        (OCTETS | {"content-encoding": "br"}, b"", "'br'"),
        ({"content-type": "text/plain"}, b"new", "octet-stream"),
        (
            {"content-type": "multipart/form-data; boundary=b"},
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew',
            "final boundary",
        ),
    ],
    ids=["short-gzip", "not-gzip", "brotli", "text", "short-form"],
)
def test_a_malformed_upload_leaves_the_old_file(inside, folder, headers, body, cause):
    url = f"/files?path={folder}"
    inside("POST", url, content=b"old", headers=OCTETS).raise_for_status()
    reply = inside("POST", url, content=body, headers=headers)
    assert reply.status_code == 400
    assert cause in reply.json()["message"]
    assert inside("GET", url).content == b"old"


def test_an_upload_takes_little_of_the_apis_memory_and_stops_at_a_full_disk(inside, installation):
    url, api = "/files?path=/run/huge", installation.pid("api")
    Path(f"/proc/{api}/clear_refs").write_text("5")
    before = peak_mib(api)
    body = gzip.compress(bytes(1 << 24)) * 64
    reply = inside("POST", url, content=body, headers=OCTETS | {"content-encoding": "gzip"})
    inside("POST", "/filesystem.Filesystem/Remove", json={"path": "/run/huge"})
    assert reply.status_code == 507
    assert peak_mib(api) - before < 32
