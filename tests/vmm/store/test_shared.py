"""Objects in a real bucket, seen through the caches of several workers."""

import itertools
import time
from contextlib import closing

import pytest

from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.builds import cache as build_cache
from caisson_vmm.model import eviction
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.manifests import CONTENT, chunks_of
from caisson_vmm.store.shared import SharedObjects
from tests.support.installation import wait_for
from tests.support.keys import FixedKeys
from tests.support.stored import KEY, flip, noise, put_snapshot, read_back


@pytest.fixture
def bucket(seaweedfs):
    return seaweedfs.bucket(seaweedfs.settings())


@pytest.fixture
def worker(bucket, tmp_path):
    """Makes one, with an empty cache."""
    numbers = itertools.count()

    def make(cache_bytes=1 << 30, grace=3600):
        cache = ChunkCache(tmp_path / f"cache{next(numbers)}", cache_bytes)
        # No request is ever late, however busy the machine is.
        return SharedObjects(bucket, FixedKeys(), cache, grace, clock=lambda: 0)

    return make


def keys(bucket, *folders):
    return sorted(entry.key for folder in folders for entry in bucket.list(folder))


def cached_files(store):
    return list(store.cache.root.iterdir())


def write(store, object_id, files, defer_upload=False):
    """As a save does, which keeps what it stores."""
    with closing(store.writer(cached=True)) as writer:
        file = writer.put_file(files["f"], KEY, defer_upload)
        writer.add(object_id, Manifest(files={"f": file}), KEY)
        writer.commit()


def fetch_all(store, object_id):
    """As a start does."""
    for name, size in chunks_of(store.manifest(object_id)).items():
        store.cache.offer(name, store.read_chunk(name, size))


def test_a_reader_fetches_once_and_then_says_that_it_has_the_object(worker, bucket, tmp_path):
    writer, reader = worker(), worker()
    write(writer, "a", noise(tmp_path / "in", 1))
    reader.manifest("a")
    assert (writer.cache.complete_objects(), reader.cache.complete_objects()) == (["a"], [])
    fetch_all(reader, "a")
    assert reader.cache.complete_objects() == ["a"]
    bucket.delete_all(keys(bucket, "chunks"))
    assert read_back(reader, "a", tmp_path / "out") == (tmp_path / "in").read_bytes()
    with pytest.raises(CorruptError, match="is missing"):
        read_back(worker(), "a", tmp_path / "out")
    reader.delete("a")
    assert reader.cache.complete_objects() == []


def test_a_short_or_lost_copy_is_fetched_again_and_damage_in_the_bucket_is_refused(
    worker, bucket, tmp_path
):
    store = worker()
    write(store, "a", noise(tmp_path / "in", 1))
    damaged, gone = cached_files(store)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    gone.unlink()
    assert read_back(store, "a", tmp_path / "out") == (tmp_path / "in").read_bytes()
    key = keys(bucket, "chunks")[0]
    bucket.put(key, flip(bucket.get(key)))
    other = worker()
    with pytest.raises(CorruptError, match=key[-64:]):
        fetch_all(other, "a")
    assert key[-64:] not in [path.name[-64:] for path in cached_files(other)]


@pytest.mark.parametrize("defer_upload", [False, True])
def test_a_chunk_that_rotted_in_the_bucket_is_replaced_by_the_next_writer(
    worker, bucket, tmp_path, defer_upload
):
    store, files = worker(), noise(tmp_path / "in", 1)
    store.put("old", files, KEY)
    key = keys(bucket, "chunks")[0]
    bucket.put(key, flip(bucket.get(key)))
    write(store, "new", files, defer_upload)
    for name in ("old", "new"):
        assert read_back(worker(), name, tmp_path / "out") == (tmp_path / "in").read_bytes()


@pytest.mark.parametrize("defer_upload", [False, True])
def test_an_object_may_be_larger_than_the_cache(worker, bucket, tmp_path, defer_upload):
    store = worker(cache_bytes=3 * SEGMENT)
    with closing(store.writer(cached=True)) as writer:
        file = writer.put_file(noise(tmp_path / "in", 1, 6 * SEGMENT)["f"], KEY, defer_upload)
        writer.add("a", Manifest(files={"f": file}), KEY)
        assert not store.exists("a") and len(keys(bucket, "chunks")) == (0 if defer_upload else 6)
        writer.commit()
    for reader in (store, worker(cache_bytes=0)):
        assert read_back(reader, "a", tmp_path / "out") == (tmp_path / "in").read_bytes()
        fetch_all(reader, "a")
        reader.cache.trim()
        assert sum(path.stat().st_size for path in cached_files(reader)) <= 3 * SEGMENT
        assert reader.cache.complete_objects() == []


def test_collections_take_garbage_in_stages_and_restore_what_is_wanted(worker, bucket, tmp_path):
    store, collector = worker(), worker(grace=1)

    def collect_until(condition, what):
        wait_for(lambda: collector.collect_garbage(()) and condition(), what)

    bucket.put("fences/worker.1", b"")
    store.put("image-a", {CONTENT: noise(tmp_path / "image", 1)["f"]}, KEY)
    kept = put_snapshot(store, "kept", noise(tmp_path / "kept", 2), "image-a")
    needed, stored = keys(bucket, "chunks", "objects"), bucket.get("objects/kept")
    store.put("dropped", noise(tmp_path / "dropped", 3), KEY)
    store.delete("dropped")
    store.delete("kept")
    time.sleep(2)  # So that one collection finds all of it old enough.
    collect_until(lambda: keys(bucket, "fossils/chunks") and not store.exists("image-a"), "trash")
    # As a writer would that had seen its chunks and its image just before that collection.
    bucket.put("objects/kept", stored)
    assert read_back(worker(), "kept", tmp_path / "out") == (tmp_path / "kept").read_bytes()
    worker().unpack(worker().image(kept, "kernel"), tmp_path / "kernel")
    assert (tmp_path / "kernel").read_bytes() == (tmp_path / "image").read_bytes()
    collect_until(lambda: not keys(bucket, "fossils"), "the trash to be emptied")
    assert keys(bucket, "chunks", "objects") == needed
    assert read_back(worker(), "kept", tmp_path / "out") == (tmp_path / "kept").read_bytes()
    store.delete("kept")
    collect_until(lambda: not keys(bucket, "chunks", "objects", "fossils"), "an empty bucket")
    assert bucket.exists("fences/worker.1")


def test_more_objects_are_deleted_at_once_than_one_request_can_name(worker, bucket):
    store, names = worker(), [f"o{number}" for number in range(1000)]
    for name in (names[0], names[-1], "other"):
        store.put(name, {}, KEY)
    store.delete(*names)
    assert keys(bucket, "objects") == ["objects/other"]


def test_the_build_cache_keeps_what_any_worker_used_last(worker, bucket, tmp_path, monkeypatch):
    first, second = worker(), worker()
    for seed, name in enumerate(("cache-used", "cache-idle")):
        first.put(name, {"content": noise(tmp_path / name, seed, 600 << 10)["f"]}, KEY)
    first.touch("cache-gone")
    time.sleep(1.1)  # The bucket dates by whole seconds.
    assert build_cache.find(second, "cache-used")
    monkeypatch.setattr(eviction, "_SPARED_SECONDS", -60)
    assert build_cache.expire(first, VmmSettings.model_construct(build_cache_mib=1))
    assert keys(bucket, "objects", "used") == ["objects/cache-used", "used/cache-used"]
