"""Whose the build cache's objects are, and how long they stay."""

import os
import time

import pytest

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.builds.buildkit_state import BuildKitState
from caisson_vmm.builds.cache import BuildCache, expire
from caisson_vmm.model.eviction import FIRST_BUILDS_KEPT
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import owner_of as owner_of_chunk
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.keys import SHARED, Key
from caisson_vmm.store.local import LocalObjects
from tests.support.keys import FixedKeys, owner_of


@pytest.fixture
def objects(tmp_path):
    return LocalObjects(tmp_path / "store", FixedKeys(), ChunkCache(tmp_path / "cache", 0))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    return Delta.of_file(tmp_path / "file")


def grow_older(objects, seconds):
    for path in objects.root.glob("objects/*"):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


@pytest.mark.parametrize(("scope", "owner"), [("", SHARED), ("a/lab", owner_of("a"))])
def test_a_scope_writes_under_its_tenants_key(objects, file, scope, owner):
    cache = BuildCache(objects, scope)
    (piece,) = cache.put(cache.id("x"), file).segments
    assert owner_of_chunk(piece.digest) == owner and cache.is_shared == (owner == SHARED)


def test_an_id_takes_the_tenants_key_and_outlasts_a_rotation(objects):
    known = BuildCache(objects, "a").id("layer")
    assert known != BuildCache(objects, "a/lab").id("layer")
    objects.keys.version = 2
    assert known == BuildCache(objects, "a").id("layer")
    objects.keys.by_id = lambda key_id: Key(key_id, bytes(32))
    assert known != BuildCache(objects, "a").id("layer")


def test_an_upload_expires_soon_only_if_no_build_waits_for_it(objects, file):
    cache, names = BuildCache(objects, "a"), ["waiting", "spent", "asked for again"]
    for name in names:
        cache.put(cache.upload_id(name), file)
    for name in names[1:]:
        cache.spend_upload(name)
    assert cache.claim_upload(names[2]) and not expire(objects, VmmSettings())
    grow_older(objects, 3700)
    assert expire(objects, VmmSettings())
    assert [cache.claim_upload(name) for name in names] == [True, False, True]


def test_buildkits_state_stays_for_the_latest_first_builds_and_for_every_rebuild(objects, file):
    cache = BuildCache(objects, "a")
    states = [BuildKitState(cache, str(number)) for number in range(FIRST_BUILDS_KEPT + 3)]
    other = BuildKitState(BuildCache(objects, "b"), "0")
    # The second is built again only after it has lost its state.
    for state in (other, states[0], *states, states[1]):
        state.store(file)
        grow_older(objects, 10)
    assert [each for each in (other, *states) if each.find() is None] == [states[2]]
