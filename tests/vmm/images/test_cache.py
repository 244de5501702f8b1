import asyncio
import hashlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.images.cache import Cache, Recipe
from caisson_vmm.model.eviction import KEEP_NEWEST, KEEP_SECONDS, stale_recipes


def recipe(content, made=None):
    async def make(work, _):
        assert not list(work.iterdir())
        if made is not None:
            made.append(content)
        await asyncio.sleep(0)
        (work / "result").write_text(content)
        return work / "result"

    return Recipe("thing", "the thing", [content], make)


async def test_a_result_is_read_only_and_named_by_its_content(tmp_path):
    cache = Cache(tmp_path)
    assert cache.find(recipe("a")) is None
    image = await cache.obtain(recipe("a"), print)
    assert image.digest == hashlib.sha256(b"a").hexdigest()
    assert image.path.read_text() == "a" and image.path.stat().st_mode & 0o777 == 0o444
    assert Cache(tmp_path).find(recipe("a")) == image
    assert cache.find(recipe("b")) is None


async def test_racing_builders_build_once(tmp_path):
    made, said = [], []
    builds = (Cache(tmp_path).obtain(recipe("a", made), said.append) for _ in range(2))
    assert len(set(await asyncio.gather(*builds))) == 1
    assert made == ["a"]
    assert said == ["Building the thing", "Waiting for a build of the thing"]


async def test_a_failed_build_leaves_nothing(tmp_path):
    async def fail(work, _):
        (work / "half").touch()
        raise ValueError

    cache = Cache(tmp_path)
    with pytest.raises(ValueError):
        await cache.obtain(Recipe("thing", "the thing", [], fail), print)
    assert os.listdir(cache.root / "thing") == ["lock"]


async def test_a_removed_image_is_built_again(tmp_path):
    cache = Cache(tmp_path)
    image = await cache.obtain(recipe("a"), print)
    image.path.unlink()
    assert cache.find(recipe("a")) is None
    assert await cache.obtain(recipe("a"), print) == image


async def test_a_build_removes_what_has_long_gone_unused(tmp_path):
    cache = Cache(tmp_path)
    names = [str(number) for number in range(KEEP_NEWEST + 2)]
    images = [await cache.obtain(recipe(name), print) for name in names]
    for age, name in enumerate(names):
        link = cache.root / "thing" / f"{recipe(name).key}.recipe"
        os.utime(link, (age, age), follow_symlinks=False)
    cache.find(recipe("0"))
    await cache.obtain(recipe("new"), print)
    assert [image.path.exists() for image in images] == [True, False, False, True, True]


@given(st.dictionaries(st.text(max_size=3), st.floats(0, 3 * KEEP_SECONDS)))
def test_only_the_oldest_and_long_unused_are_stale(last_used):
    now = 3 * KEEP_SECONDS
    gone = stale_recipes(last_used, now)
    kept = [when for key, when in last_used.items() if key not in gone]
    assert len(kept) >= min(KEEP_NEWEST, len(last_used))
    assert sum(now - when > KEEP_SECONDS for when in kept) <= KEEP_NEWEST
    for key in gone:
        assert now - last_used[key] > KEEP_SECONDS and last_used[key] <= min(kept)
