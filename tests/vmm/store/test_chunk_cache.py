import shutil
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.host.disk_budget import DiskBudget
from caisson_vmm.store import cache as module
from caisson_vmm.store.cache import ChunkCache


def digest(number):
    return bytes([number]) * 32


def held(root):
    return {int(path.name[:2], 16): path.stat().st_size for path in root.glob("chunks/*/*")}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 50)), max_size=30), st.integers(0, 200))
def test_it_keeps_the_latest_chunks_that_fit(offers, bound):
    with tempfile.TemporaryDirectory() as name:
        cache, expected = ChunkCache(Path(name), bound), {}
        for number, size in offers:
            cache.offer(digest(number), bytes(size))
            expected.pop(number, None)
            expected[number] = size
            while sum(expected.values()) > bound:
                del expected[next(iter(expected))]
            assert held(Path(name)) == expected


def test_a_read_counts_as_use_and_a_pin_outranks_the_bound(tmp_path):
    cache = ChunkCache(tmp_path, 2)
    cache.offer(digest(1), b"a")
    cache.offer(digest(2), b"b")
    assert cache.frame(digest(1)) == b"a"
    cache.offer(digest(3), b"c")
    assert held(tmp_path).keys() == {1, 3}
    for _ in range(2):
        cache.pin(digest(4), b"large", DiskBudget(tmp_path, 0))
    cache.unpin([digest(4)])
    assert held(tmp_path).keys() == {4}
    cache.unpin([digest(4)])
    assert not held(tmp_path)


def test_it_outlasts_a_restart_but_not_a_full_disk_or_long_disuse(tmp_path, monkeypatch):
    ChunkCache(tmp_path, 9).offer(digest(1), b"a")
    (tmp_path / "chunks/01/.unfinished").touch()
    assert ChunkCache(tmp_path, 9).frame(digest(1)) == b"a" and held(tmp_path) == {1: 1}
    cramped = ChunkCache(tmp_path, 9, wants_free=shutil.disk_usage(tmp_path).total)
    cramped.offer(digest(2), b"b")
    assert not held(tmp_path)
    (cache := ChunkCache(tmp_path, 9)).offer(digest(3), b"c")
    monkeypatch.setattr(module, "MAX_IDLE_SECONDS", -1)
    cache.trim()
    assert not held(tmp_path)
