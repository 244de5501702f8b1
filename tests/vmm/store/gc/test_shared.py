"""Workers that write, read and collect garbage at once, their requests interleaved by a seed."""

import random
import threading
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE
from caisson_vmm.store import objects, shared, writer
from caisson_vmm.store.buckets.base import Bucket, Entry
from caisson_vmm.store.buckets.check import check_bucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.gc import marks
from caisson_vmm.store.gc import shared as shared_gc
from caisson_vmm.store.gc.trash import TrashEntry
from caisson_vmm.store.manifests import chunks_of
from caisson_vmm.store.shared import SharedObjects
from tests.support.keys import FixedKeys
from tests.support.stored import KEY, flip, noise, put_snapshot

GRACE = 100
SEEDS = range(40)


class Turns(Bucket):
    """A bucket with a clock. After each request, it is the turn of a worker that the seed picks."""

    def __init__(self, seed=0, request_seconds=1, stall_rate=0.02):
        self._request_seconds, self._stall_rate = request_seconds, stall_rate
        self.random = random.Random(seed)
        self.now = 0.0
        self.data = {}
        self._turns = {}
        self._stalled = {}

    def put(self, key, data):
        self.data[key] = data, int(self.now)
        self._pass()

    def get(self, key):
        return self._pass(self.data.get(key, [None])[0])

    def stat(self, key):
        found = self.data.get(key)
        return self._pass(found and Entry(key, len(found[0]), found[1]))

    def delete_all(self, keys):
        for key in keys:
            self.data.pop(key, None)
        self._pass()

    def list(self, folder):
        """A listing is no snapshot: it goes on from the last key that it gave."""
        last = ""
        while key := min((k for k in self.data if k > last and k.startswith(folder)), default=""):
            last = key
            yield self.stat(key)

    def run(self, workers):
        failures = []

        def take_part(work):
            self._turns[threading.current_thread()].acquire()
            try:
                work()
            except Exception as error:
                failures.append(error)
            del self._turns[threading.current_thread()]
            self._wake_one()

        threads = [threading.Thread(target=take_part, args=[work]) for work in workers]
        self._turns = {thread: threading.Semaphore(0) for thread in threads}
        for thread in threads:
            thread.start()
        self._wake_one()
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]

    def wait(self, seconds):
        if turn := self._turns.get(me := threading.current_thread()):
            self._stalled[me] = self.now + seconds
            self._wake_one()
            turn.acquire()

    def _pass(self, result=None):
        stalls = self.random.random() < self._stall_rate
        self.wait(self.random.random() * (5 * GRACE if stalls else self._request_seconds))
        return result

    def _wake_one(self):
        if self._turns:
            thread = min(self._turns, key=lambda thread: self._stalled.get(thread, 0))
            self.now = max(self.now, self._stalled.get(thread, 0))
            self._turns[thread].release()


@pytest.fixture(autouse=True)
def one_request_at_a_time(monkeypatch):
    for module in (objects, shared, shared_gc, marks, writer):
        monkeypatch.setattr(module, "in_parallel", lambda work, items, *_: [*map(work, items)])


def simulate(folder, seed, chain=False):
    """Gives what acknowledged objects were found to lack, and the bucket."""
    # A collection misses a chain only while that is busy, so there stalls are rare.
    bucket, lost = Turns(seed, 6, 0.002) if chain else Turns(seed), []
    store = SharedObjects(
        bucket, FixedKeys(), ChunkCache(folder / "cache", 0), GRACE, clock=lambda: bucket.now
    )
    files = [noise(folder / str(number), number, PAGE) for number in range(5)]
    choose, writers = bucket.random.randrange, []

    def lacks(*manifests):
        present = {
            (TrashEntry.parse(key) or TrashEntry(key, key, 0)).original for key in bucket.data
        }
        images = [f"objects/{name}" for name in manifests[0].image_objects.values()]
        chunks = [chunk_key(digest) for each in manifests for digest in chunks_of(each)]
        return {*images, *chunks} - present

    images = [store.put(f"image-{number}", files[number], KEY) for number in range(2)]

    def write():
        for _ in range(8):
            name, image = f"o{choose(1 << 40)}", choose(2)
            bucket.wait(choose(3 * GRACE))
            # A writer that stalls for longer than the grace may fail, and has promised nothing.
            with suppress(CorruptError):
                if not store.exists(f"image-{image}"):
                    store.put(f"image-{image}", files[image], KEY)
                manifest = put_snapshot(store, name, files[choose(5)], f"image-{image}")
                bucket.wait(choose(3 * GRACE))
                lost.extend(lacks(manifest, images[image]))
            store.delete(name)
        writers.pop()

    def save_in_a_chain():
        """Each save names the chunks of the last, and then deletes it, as checkpoints do."""
        name, seen_at = "first", bucket.now
        manifest = store.put(name, files[4], KEY)
        with suppress(CorruptError):
            for _ in range(60):
                with closing(store.writer()) as save:
                    save.trust_seen(chunks_of(manifest), seen_at)
                    save.add(new := f"o{choose(1 << 40)}", Manifest(files=manifest.files), KEY)
                    save.commit()
                store.delete(name)
                name, seen_at = new, save.seen_at
        lost.extend(lacks(manifest))
        store.delete(name)
        writers.pop()

    def keep_collecting():
        while writers:
            store.collect_garbage(())
            bucket.wait(choose(GRACE // 2))

    writers += [save_in_a_chain] if chain else [write, write]
    bucket.run([*writers, *[keep_collecting] * (1 if chain else 3)])
    for _ in range(8):
        bucket.now += 2 * GRACE
        store.collect_garbage(())
    return lost, bucket


@pytest.mark.parametrize("chain", [False, True])
def test_nothing_acknowledged_is_lost_and_all_garbage_goes(tmp_path, chain):
    for seed in SEEDS[: 20 if chain else None]:
        lost, bucket = simulate(tmp_path, seed, chain)
        assert not lost, seed
        assert bucket.data.keys() == {"sweeps/clock", "sweeps/latest", "sweeps/report"}, seed


@pytest.mark.parametrize(
    "guard",
    [
        (shared, "WRITER_SHARE", 1000),
        (shared_gc.SharedCollector, "_restore", lambda *_: None),
        (
            TrashEntry,
            "new",
            lambda original, made: TrashEntry(f"fossils/{original}.0.{0:016}", original, 0),
        ),
    ],
    ids=["a late writer checks again", "trash is restored", "trash waits"],
)
def test_each_guard_is_needed(tmp_path, monkeypatch, guard):
    monkeypatch.setattr(*guard)
    assert any(simulate(tmp_path, seed)[0] for seed in range(400))


def test_a_chain_that_never_looks_for_its_chunks_loses_them(tmp_path, monkeypatch):
    monkeypatch.setattr(writer.ObjectWriter, "trust_seen", lambda w, c, _: w.trust_pinned(c))
    assert any(simulate(tmp_path, seed, chain=True)[0] for seed in SEEDS)


def test_trash_that_is_needed_is_restored_before_it_expires(tmp_path):
    bucket = Turns()
    store = SharedObjects(
        bucket, FixedKeys(), ChunkCache(tmp_path / "cache", 0), GRACE, clock=lambda: bucket.now
    )
    names = chunks_of(store.put("a", noise(tmp_path / "a", 1, PAGE), KEY))
    store.delete("a")
    bucket.now += 2 * GRACE
    store.collect_garbage(())
    assert not list(bucket.list("chunks"))
    store.pin("pin-a", names)
    store.collect_garbage((), even_if_early=True)
    assert list(bucket.list("chunks"))


def test_a_damaged_manifest_keeps_its_chunks_until_it_is_deleted(tmp_path):
    bucket = Turns()
    store = SharedObjects(
        bucket, FixedKeys(), ChunkCache(tmp_path / "cache", 0), GRACE, clock=lambda: bucket.now
    )
    store.put("a", noise(tmp_path / "a", 1), KEY)
    bucket.put("objects/a", flip(bucket.get("objects/a")))
    chunks = list(bucket.list("chunks"))
    bucket.now += 2 * GRACE
    store.collect_garbage(())
    assert list(bucket.list("chunks")) == chunks
    store.delete("a")
    store.collect_garbage(())
    assert list(bucket.list("chunks")) == chunks, "the last collection began too recently"
    bucket.now += GRACE
    store.collect_garbage(())
    assert not list(bucket.list("chunks"))


@given(st.sampled_from(["chunks/ab/", "objects/"]), st.from_regex(r"[a-z0-9.-]+", fullmatch=True))
def test_a_trash_entry_names_its_key_and_no_other_key_is_one(folder, name):
    item = TrashEntry.new(folder + name, 1_800_000_000)
    assert TrashEntry.parse(item.key) == item
    assert not TrashEntry.parse(TrashEntry.new(f"fences/{name}", 0).key) and not TrashEntry.parse(
        item.original
    )


@pytest.mark.parametrize(
    ("method", "fault"),
    [("put", "give back"), ("list", "list"), ("delete", "still has"), ("copy", "keep a copy")],
)
def test_the_check_finds_a_service_that_only_pretends(method, fault):
    bucket = Turns()
    assert not check_bucket(bucket)
    setattr(bucket, method, lambda *_: [])
    assert fault in check_bucket(bucket) and not bucket.data
