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
    return {int(path.name[:2], 16): path.stat().st_size for path in root.iterdir()}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 50)), max_size=30), st.integers(0, 200))
def test_it_keeps_the_latest_chunks_that_fit(offers, bound):
    with tempfile.TemporaryDirectory() as name:
        cache, expected = ChunkCache(Path(name), bound), {}
        sizes = dict(offers)
        for number, _ in offers:
            cache.offer(digest(number), bytes(sizes[number]))
            cache.trim()
            expected.pop(number, None)
            expected[number] = sizes[number]
            while sum(expected.values()) > bound:
                del expected[next(iter(expected))]
            assert held(Path(name)) == expected


def test_a_read_counts_as_use_and_a_hold_outranks_the_bound(tmp_path):
    cache = ChunkCache(tmp_path, 2)
    cache.offer(digest(1), b"a")
    cache.offer(digest(2), b"b")
    assert cache.get(digest(1)) == b"a"
    cache.offer(digest(3), b"c")
    cache.trim()
    assert held(tmp_path).keys() == {1, 3}
    for _ in range(2):
        cache.hold([digest(4)])
        cache.put(digest(4), b"large", DiskBudget(tmp_path, 0))
    cache.release([digest(4)])
    cache.trim()
    assert held(tmp_path).keys() == {1, 3, 4}
    cache.release([digest(4)])
    cache.trim()
    assert not held(tmp_path)


def test_it_outlasts_a_restart_but_not_a_full_disk_or_long_disuse(tmp_path, monkeypatch):
    ChunkCache(tmp_path, 9).offer(digest(1), b"a")
    (tmp_path / ".unfinished").touch()
    assert ChunkCache(tmp_path, 9).get(digest(1)) == b"a" and held(tmp_path) == {1: 1}
    cramped = ChunkCache(tmp_path, 9, wants_free=shutil.disk_usage(tmp_path).total)
    cramped.offer(digest(2), b"b")
    cramped.trim()
    assert not held(tmp_path)
    (cache := ChunkCache(tmp_path, 9)).offer(digest(3), b"c")
    monkeypatch.setattr(module, "MAX_IDLE_SECONDS", -1)
    cache.trim()
    assert not held(tmp_path)
