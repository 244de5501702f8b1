"""What a collection does in both kinds of store."""

import os
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.vmm.v1.storage_pb2 import WorkingSet
from caisson_vmm.model.pages import PAGE
from caisson_vmm.store import disk_set
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.gc import local
from caisson_vmm.store.gc.marks import PIN_SECONDS, last_report
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.manifests import CONTENT, chunks_of
from tests.support.keys import FixedKeys
from tests.support.size import only_full
from tests.support.stored import (
    GRACE,
    KEY,
    flip,
    local_store,
    noise,
    put_plain,
    put_snapshot,
    read_back,
)


class Store:
    def __init__(self, objects, folder, monkeypatch):
        self.objects, self.bucket, self._folder = objects, objects.bucket, folder
        self.now, put = time.time(), FolderBucket.put

        def dated_put(bucket, key, data):
            put(bucket, key, data)
            os.utime(bucket.root / key, (self.now, self.now))

        monkeypatch.setattr(FolderBucket, "put", dated_put)
        monkeypatch.setattr(local, "time", self)

    def time(self):
        return self.now

    monotonic = time

    def put(self, name, key=KEY, seed=None):
        files = {CONTENT: noise(self._folder / name, seed or name, PAGE)["f"]}
        (chunk,) = chunks_of(self.objects.put(name, files, key))
        return chunk

    def collect(self, times=5):
        """Often enough for an image, and then its chunks, to pass through the trash."""
        self.objects.keys.down = True
        for _ in range(times):
            self.now += 1.5 * GRACE
            self.objects.collect_garbage(())
        self.objects.keys.down = False
        return last_report(self.bucket)

    def has(self, chunk):
        return any(self.bucket.root.rglob(f"{chunk.hex()}*"))


@pytest.fixture
def store(any_store, tmp_path, monkeypatch):
    return Store(any_store, tmp_path, monkeypatch)


@pytest.mark.parametrize("damage", [flip, lambda _: b""])
def test_a_bad_manifest_can_be_repaired_later_and_newer_garbage_goes_meanwhile(
    store, tmp_path, damage
):
    image = store.put("image-a")
    put_snapshot(store.objects, "a", noise(tmp_path / "a", 1), "image-a")
    older = store.put("older")
    store.bucket.put("objects/a", damage(sound := store.bucket.get("objects/a")))
    store.objects.delete("older")
    assert store.collect().unreadable == 1
    store.now += 1
    newer, kept = store.put("newer"), store.put("kept")
    store.objects.delete("newer")
    store.collect()
    assert not store.has(newer) and all(map(store.has, (older, kept, image)))

    store.bucket.put("objects/a", sound)
    assert not store.collect().unreadable and not store.has(older)
    assert read_back(store.objects, "a", tmp_path / "out") == (tmp_path / "a").read_bytes()
    assert store.objects.exists("image-a") and store.has(image)


def test_a_store_that_was_moved_keeps_what_a_bad_manifest_may_need(store):
    chunk = store.put("a")
    store.bucket.put("objects/a", b"damaged")
    store.collect()
    for key in ("objects/a", chunk_key(chunk)):
        store.now += 1
        store.bucket.put(key, store.bucket.get(key))
    store.collect()
    assert store.has(chunk)


def test_a_bad_image_that_nothing_names_goes(store):
    chunk = store.put("image-a")
    store.bucket.put("objects/image-a", b"damaged")
    assert not store.collect().unreadable
    assert not store.has(chunk) and not store.objects.exists("image-a")


def test_a_pin_keeps_its_chunks_until_it_is_released_or_nobody_renews_it(store):
    chunks = {name: store.put(name) for name in ("renewed", "abandoned", "released")}
    for name, chunk in chunks.items():
        store.objects.pin(f"pin-{name}", [chunk])
    store.objects.delete(*chunks)
    store.collect()
    assert all(map(store.has, chunks.values()))
    store.objects.release("pin-released")
    if not isinstance(store.objects, LocalObjects):
        store.now += GRACE / 2
        store.objects.collect_garbage(())
        assert store.bucket.exists(chunk_key(chunks["released"]))
    store.now += PIN_SECONDS
    store.objects.pin("pin-renewed", [chunks["renewed"]])
    store.collect()
    assert [name for name, chunk in chunks.items() if store.has(chunk)] == ["renewed"]


def test_a_vmm_that_was_away_for_a_month_has_time_to_renew_its_pins(tmp_path):
    store = local_store(tmp_path)
    store.pin("pin-a", chunks_of(store.put("a", noise(tmp_path / "a", 1), KEY)))
    os.utime(store.root / "objects/pin-a", (0, 0))
    assert store.collect_garbage(()) and store.exists("pin-a")


def test_a_hint_goes_with_its_object(store):
    for name in "ab":
        store.put(name)
        store.objects.put_working_set(name, WorkingSet(), KEY)
    store.bucket.delete("objects/b")
    store.collect(1)
    assert [entry.key for entry in store.bucket.list("hints")] == ["hints/a"]


def test_the_report_counts_each_owners_chunks_once_and_what_is_plain(store):
    other = FixedKeys("b").for_object("")
    ours, _ = store.put("a", seed=1), store.put("twin", seed=1)
    theirs = [store.put("b", other, seed=1), store.put("c", other)]
    store.put("garbage")
    store.objects.delete("garbage")
    put_plain(store.bucket, "old", bytes(range(256)) * 16)
    sizes = [store.bucket.stat(chunk_key(chunk)).size for chunk in (ours, *theirs)]
    report = store.collect(1)
    assert report.plain_objects == 1 and report.plain_bytes > 0
    expected = {KEY.owner.hex(): sizes[0], other.owner.hex(): sum(sizes[1:])}
    assert dict(report.stored_bytes) == expected | {"": report.plain_bytes}
    store.objects.delete("old")
    report = store.collect()
    assert (report.plain_objects, report.plain_bytes) == (0, 0)


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"]), max_size=3)), st.text("ab"))
def test_a_disk_set_is_a_set(tmp_path_factory, items, other):
    with DiskSet(tmp_path_factory.getbasetemp()) as found:
        found.update(items)
        assert [*found] == sorted(set(items)) and len(found) == len(set(items))
        assert (other in found) == (other in items)


def test_a_disk_set_outgrows_its_cache_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_set, "CACHE_KIB", 64)
    items = [f"{number:088}" for number in range(5000)]
    with DiskSet(tmp_path) as found:
        found.update(reversed(items))
        assert [*found] == items and not any(tmp_path.iterdir())


@only_full
@pytest.mark.parametrize("kind", ["own", "shared"])
def test_a_collections_memory_does_not_grow_with_the_store(tmp_path, kind):
    def peak_mib(chunks):
        argv = [sys.executable, "-m", "tests.vmm.store.gc.sweep_memory", kind, str(chunks)]
        return int(subprocess.check_output([*argv, tmp_path / str(chunks)]).split()[0])

    assert peak_mib(400_000) < peak_mib(100_000) + 4
