import hashlib
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.host.sparse import clone, make_empty
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE, SEGMENT, pages_in
from caisson_vmm.store import objects
from caisson_vmm.store.delta import Delta, Patch
from tests.support.stored import KEY, flip, local_store, noise, put_snapshot, read_back

SIZE = 3 * SEGMENT
writes = st.lists(
    st.tuples(st.integers(0, SIZE - 1), st.integers(1, 40 * PAGE), st.integers(0, 2)), max_size=6
)


def scribble(path, writes):
    """Seed 0 writes zeros, which must still replace what a base has there."""
    size = path.stat().st_size
    with open(path, "r+b") as file:
        for offset, length, seed in writes:
            file.seek(offset % size)
            data = random.Random(seed).randbytes(length) if seed else bytes(length)
            file.write(data[: size - offset % size])


def chunks(folder):
    return sorted((folder / "v1/chunks").glob("*/*"))


@pytest.fixture
def store(tmp_path):
    return local_store(tmp_path)


@settings(max_examples=25)
@given(st.integers(1, SIZE), writes)
def test_any_file_comes_back_the_same(size, writes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_empty(folder / "in", size)
        scribble(folder / "in", writes)
        store = local_store(folder)
        store.put("a", {"f": Delta.of_file(folder / "in")}, KEY)
        assert read_back(store, "a", folder / "out") == (folder / "in").read_bytes()


@settings(max_examples=25)
@given(writes, writes, writes)
def test_patches_over_a_base_come_back_the_same(in_base, first, second):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_empty(folder / "0", SIZE)
        scribble(folder / "0", in_base)
        patches = []
        for number, changes in enumerate((first, second), 1):
            clone(folder / str(number - 1), folder / str(number))
            scribble(folder / str(number), changes)
            changed = pages_in((at, min(at + length, SIZE)) for at, length, _ in changes)
            patches.append(Patch(folder / str(number), changed))
        store = local_store(folder)
        manifest = store.put("a", {"f": Delta(SIZE, patches, folder / "0")}, KEY)
        clone(folder / "0", folder / "out")
        store.fill(manifest.files["f"], folder / "out")
        assert (folder / "out").read_bytes() == (folder / "2").read_bytes()


def test_only_pages_that_differ_from_the_base_are_stored(store, tmp_path):
    noise(tmp_path / "base", 1, SIZE)
    clone(tmp_path / "base", tmp_path / "new")
    scribble(tmp_path / "new", [(SEGMENT + 5, 1, 2)])
    everything = Patch(tmp_path / "new", pages_in([(0, SIZE)]))
    manifest = store.put("a", {"f": Delta(SIZE, [everything], tmp_path / "base")}, KEY)
    assert PAGE <= manifest.stored_bytes < 2 * PAGE


def test_equal_content_is_stored_once_and_compressed(store, tmp_path):
    (tmp_path / "in").write_bytes(b"caisson!" * (SIZE // 8))
    for name in "ab":
        store.put(name, {"f": Delta.of_file(tmp_path / "in")}, KEY)
    (chunk,) = chunks(tmp_path)
    assert chunk.stat().st_size < SEGMENT / 100


@pytest.mark.parametrize(
    "damage",
    [flip, lambda d: d[:-9], lambda d: b"", lambda d: zstandard.compress(bytes(1 << 26)), None],
)
def test_damage_is_detected_and_a_later_write_repairs_it(store, tmp_path, damage):
    files = noise(tmp_path / "in", 1)
    store.put("a", files, KEY)
    chunk = chunks(tmp_path)[0]
    chunk.write_bytes(damage(chunk.read_bytes())) if damage else chunk.unlink()
    with pytest.raises(CorruptError, match=chunk.name):
        read_back(store, "a", tmp_path / "out")
    store.put("b", files, KEY)
    assert read_back(store, "a", tmp_path / "out") == (tmp_path / "in").read_bytes()


def test_a_damaged_manifest_is_refused_and_keeps_its_chunks(store, tmp_path):
    store.put("a", noise(tmp_path / "in", 1), KEY)
    manifest, before = tmp_path / "v1/objects/a", chunks(tmp_path)
    manifest.write_bytes(flip(manifest.read_bytes()))
    with pytest.raises(CorruptError):
        store.manifest("a")
    store.collect_garbage(())
    assert chunks(tmp_path) == before


def test_no_write_takes_the_room_that_is_kept_free(store, tmp_path):
    store.put("kept", noise(tmp_path / "in", 1), KEY)
    cramped = local_store(tmp_path, keep_free=shutil.disk_usage(tmp_path).total)
    before = chunks(tmp_path)
    for write in (
        lambda: cramped.put("new", noise(tmp_path / "in", 2), KEY),
        lambda: read_back(cramped, "kept", tmp_path / "out"),
    ):
        with pytest.raises(OSError, match="No space left"):
            write()
    assert chunks(tmp_path) == before and not store.exists("new")


def test_a_newer_format_is_refused_by_name(store, tmp_path):
    body = Manifest(format_version=3).SerializeToString()
    (tmp_path / "v1/objects/a").write_bytes(hashlib.sha256(body).digest() + body)
    with pytest.raises(CaissonError, match="format 3") as refused:
        store.manifest("a")
    assert refused.value.reason == Reason.SNAPSHOT_INCOMPATIBLE


def test_a_collection_keeps_what_snapshots_and_machines_need_and_nothing_else(store, tmp_path):
    for seed, name in enumerate(("image-needed", "image-running", "image-unused")):
        store.put(name, noise(tmp_path / name, seed), KEY)
    for name in ("kept", "twin"):
        put_snapshot(store, name, noise(tmp_path / name, 9), "image-needed")
    store.delete("twin")
    assert store.collect_garbage({"image-running"})
    assert not store.exists("image-unused") and len(chunks(tmp_path)) == 6
    for name in ("kept", "image-needed", "image-running"):
        assert read_back(store, name, tmp_path / "out") == (tmp_path / name).read_bytes()
    store.delete("kept")
    assert store.collect_garbage(())
    assert not chunks(tmp_path) and not list((tmp_path / "v1/objects").iterdir())


def test_a_collection_takes_garbage_from_beside_a_writer_and_spares_what_it_found_stored(
    store, tmp_path
):
    files = noise(tmp_path / "in", 1)
    store.put("twin", files, KEY)
    written = chunks(tmp_path)
    store.put("garbage", noise(tmp_path / "other", 2), KEY)
    store.delete("twin", "garbage")
    with closing(store.writer()) as writer:
        writer.add("a", Manifest(files={"f": writer.put_file(files["f"], KEY)}), KEY)
        assert not store.collect_garbage(()) and chunks(tmp_path) == written
        writer.commit()
    assert store.collect_garbage(())
    assert read_back(store, "a", tmp_path / "out") == (tmp_path / "in").read_bytes()


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_a_reader_keeps_only_what_goes_while_it_reads(store, tmp_path, change):
    store.put("image-a", noise(tmp_path / "image", 1), KEY)
    put_snapshot(store, "a", noise(tmp_path / "in", 2), "image-a")
    read = chunks(tmp_path)
    store.put("garbage", noise(tmp_path / "other", 3), KEY)
    store.delete("garbage")
    with store.in_use():
        store.delete("a") if change == "delete" else store.put("a", {}, KEY)
        assert not store.collect_garbage(())
        assert chunks(tmp_path) == read and store.exists("image-a")
    assert store.collect_garbage(()) and not chunks(tmp_path)


def test_calls_that_always_overlap_lose_nothing_to_collections(store, tmp_path):
    """Few contents, so that writers keep finding chunks that have just become garbage."""
    contents = [noise(tmp_path / f"in{seed}", seed, PAGE) for seed in range(3)]

    def churn(name):
        for seed in random.Random(name).choices(range(3), k=60):
            store.put(name, contents[seed], KEY)
            with store.in_use():
                layer = store.manifest(name).files["f"]
                store.delete(name)
                store.unpack(layer, tmp_path / name)
            assert (tmp_path / name).read_bytes() == (tmp_path / f"in{seed}").read_bytes()
            (tmp_path / name).unlink()

    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(churn, name) for name in "ab"]
        while not all(call.done() for call in calls):
            store.collect_garbage(())
    assert [call.result() for call in calls] == [None, None]
    assert store.collect_garbage(()) and not chunks(tmp_path)


@pytest.mark.parametrize("damaged", ["chunk", "manifest", "our copy"])
def test_a_stored_image_is_repaired_from_a_workers_copy(
    store, tmp_path, monkeypatch, caplog, damaged
):
    noise(tmp_path / "in", 1)
    good = (tmp_path / "in").read_bytes()
    image = store.put_image("image-a", tmp_path / "in", KEY)
    path = {"chunk": chunks(tmp_path)[0], "manifest": tmp_path / "v1/objects" / image}
    path = path.get(damaged, tmp_path / "in")
    path.write_bytes(flip(path.read_bytes()))
    monkeypatch.setattr(objects, "IMAGE_CHECK_SECONDS", -60)
    store.put_image("image-a", tmp_path / "in", KEY)
    assert read_back(store, image, tmp_path / "out", "content") == good
    assert ("differs from this worker's copy" in caplog.text) == (damaged == "our copy")
