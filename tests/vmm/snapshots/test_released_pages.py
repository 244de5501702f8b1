"""A chain of saves of memory whose pages are written, released and written again."""

import mmap
import os
import random
from contextlib import closing

import pytest

from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.drivers.private_pages import changed_pages
from caisson_vmm.host.layout import MEMORY
from caisson_vmm.model.pages import PAGE, SEGMENT_PAGES
from caisson_vmm.snapshots.changes import Changes
from caisson_vmm.store.delta import Delta
from tests.support.stored import KEY, local_store, read_back

SIZE = 2 * SEGMENT_PAGES * PAGE
USED = range(SEGMENT_PAGES - 6, SEGMENT_PAGES + 6)


def save(store, name, saved, path):
    with closing(store.writer()) as writer:
        changes = Changes(None, writer, {MEMORY: KEY}, saved, runs_on=True)
        changes.put_memory(Delta(SIZE, changed_pages(os.getpid(), path), path))
        writer.add(name, manifest := Manifest(files=changes.stored([MEMORY])), KEY)
        writer.commit()
        changes.note_committed(name, manifest.files)
    return writer.added_bytes


@pytest.fixture
def memory(tmp_path):
    """Over a base of zeros, which is what a file is read back over."""
    (tmp_path / MEMORY).write_bytes(bytes(SIZE))
    with (
        open(tmp_path / MEMORY, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped,
    ):
        yield mapped


@pytest.mark.parametrize("seed", range(3))
def test_each_save_has_what_the_memory_held(tmp_path, memory, seed):
    store, saved, chance = local_store(tmp_path / "store"), {}, random.Random(seed)
    for number in range(10):
        for page in chance.sample(USED, 6):
            # So few contents that a page often comes back with the one that it had.
            if byte := chance.randrange(3):
                memory[page * PAGE : (page + 1) * PAGE] = bytes([byte]) * PAGE
            else:
                memory.madvise(mmap.MADV_DONTNEED, page * PAGE, PAGE)
        save(store, f"n{number}", saved, tmp_path / MEMORY)
        is_same = read_back(store, f"n{number}", tmp_path / "back", MEMORY) == memory[:]
        assert is_same, number


def test_a_release_does_not_make_the_next_save_store_the_rest_again(tmp_path, memory):
    store, saved = local_store(tmp_path / "store"), {}
    memory[:] = random.Random(1).randbytes(SIZE)
    assert save(store, "first", saved, tmp_path / MEMORY) >= SIZE
    memory.madvise(mmap.MADV_DONTNEED, 0, PAGE)
    assert save(store, "second", saved, tmp_path / MEMORY) == 0
