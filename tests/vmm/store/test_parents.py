"""When a save looks for the chunks that it takes over from its parent."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from caisson_proto.vmm.v1.storage_pb2 import Manifest, ServedFile
from caisson_vmm.model.pages import PAGE
from caisson_vmm.snapshots import changes
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.delta import Delta, Patch
from caisson_vmm.store.pieces import chunks_in
from caisson_vmm.store.pins import Pins
from caisson_vmm.store.shared import SharedObjects
from tests.support.keys import FixedKeys
from tests.support.stored import GRACE, KEY, noise


class Saves:
    """Of a drive with one chunk that it started from, and one that its first save wrote."""

    def __init__(self, folder, monkeypatch):
        self.now, self.count, self.saved = 0, 0, {}
        bucket, cache = FolderBucket(folder / "v1"), ChunkCache(folder / "cache", 0)
        self.store = SharedObjects(bucket, FixedKeys(), cache, GRACE, clock=lambda: self.now)
        origin = self.store.put("origin", noise(folder / "f", 1, PAGE), KEY).files["f"]
        self.store.pin("pin-a", chunks_in(origin))
        file = SimpleNamespace(record=ServedFile(content=origin, pin="pin-a"))
        self.machine = SimpleNamespace(folder=folder, files={"disk": file})
        noise(folder / "f", 2, 2 * PAGE)

        def take_changes(path, parent, running):
            patches = [] if parent else [Patch(folder / "f", {0: 0b10})]
            return Delta(2 * PAGE, patches, parent=parent or origin)

        monkeypatch.setattr(changes.drives, "take_changes", take_changes)
        self.looked_for = set()
        exists = bucket.exists
        bucket.exists = lambda key: self.looked_for.add(key) or exists(key)
        self.save(0)
        (self.pinned,) = map(chunk_key, chunks_in(origin))
        (self.own,) = {*map(chunk_key, chunks_in(self.saved["disk"].stored))} - {self.pinned}

    def save(self, at, runs_on=True):
        """Gives the chunks that it looked for."""
        self.now, self.count = at, self.count + 1
        self.looked_for.clear()
        with closing(self.store.writer()) as writer:
            save = changes.Changes(self.machine, writer, {"disk": KEY}, self.saved, runs_on)
            save.check_parents(self.store, Pins(self.store, "worker"))
            save.put_drives()
            assert not any(key.startswith("chunks") for key in self.looked_for), "it is stopped"
            writer.add(f"s{self.count}", manifest := Manifest(files=save.stored(["disk"])), KEY)
            writer.commit()
            save.note_committed(f"s{self.count}", manifest.files)
        self.store.delete(f"s{self.count - 1}")
        return {key for key in self.looked_for if key.startswith("chunks")}


@pytest.fixture
def saves(tmp_path, monkeypatch):
    return Saves(tmp_path, monkeypatch)


def test_what_no_pin_keeps_is_looked_for_once_in_half_a_grace_period(saves):
    found = [saves.save(fifth * GRACE / 5) for fifth in range(1, 7)]
    assert found == [set(), set(), {saves.own}] * 2


def test_a_chunk_that_a_collection_took_for_garbage_is_put_back(saves):
    saves.store.bucket.copy(saves.own, f"fossils/{saves.own}.0.{0:016}")
    saves.store.bucket.delete(saves.own)
    saves.save(GRACE * 0.6)
    assert saves.store.bucket.exists(saves.own)


def test_nothing_is_trusted_once_the_pin_is_gone(saves):
    saves.store.delete("pin-a")
    assert saves.save(1) == {saves.own, saves.pinned}


def test_a_suspend_trusts_nothing(saves):
    assert saves.save(1, runs_on=False) == {saves.own, saves.pinned}


def test_a_parent_that_was_deleted_is_not_used(saves):
    saves.store.delete("s1")
    saves.store.bucket.delete(saves.own)
    saves.save(1)
    assert saves.store.bucket.exists(saves.own)
