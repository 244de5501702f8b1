import pytest

from caisson_lib.base.errors import CaissonError
from caisson_vmm.model.pages import PAGE, SEGMENT
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.manifests import chunks_of
from caisson_vmm.store.verify import Verifier, owners_of
from tests.support.stored import KEY, flip, noise, put_plain, put_snapshot


@pytest.fixture
def store(any_store):
    return any_store


@pytest.fixture
def verifier(store, tmp_path):
    with DiskSet(tmp_path) as whole:
        yield Verifier(store, whole)


@pytest.fixture
def parts(store, tmp_path):
    """The keys of a snapshot's parts. The worker's cache has whole copies of the chunks."""
    noise(tmp_path / "image", 1, PAGE)
    image = store.put_image("image-a", tmp_path / "image", store.keys.shared())
    put_snapshot(store, "a", noise(tmp_path / "a", 2), image)
    own, of_image = (chunks_of(store.manifest(name)) for name in ("a", image))
    for name, size in (own | of_image).items():
        store.cache.offer(name, store.read_chunk(name, size))
    return {
        "manifest": "objects/a",
        "chunk": chunk_key([*own][-1]),
        "image": f"objects/{image}",
        "image's chunk": chunk_key(next(iter(of_image))),
    }


@pytest.mark.parametrize("part", ["manifest", "chunk", "image", "image's chunk"])
@pytest.mark.parametrize("damage", [flip, None])
def test_damage_to_any_part_is_named(store, verifier, parts, part, damage):
    key, sound = parts[part], store.bucket.get(parts[part])
    store.bucket.put(key, damage(sound)) if damage else store.bucket.delete(key)
    # Only the scheduler knows that an object should be there.
    if damage or part != "manifest":
        assert key.rpartition("/")[2] in verifier.problem("a")
    store.bucket.put(key, sound)
    assert not verifier.problem("a")


def test_what_objects_share_is_read_once(store, verifier, parts):
    store.publish("twin", store.manifest("a"), KEY)
    assert not verifier.problem("a") and not verifier.problem("twin")
    assert verifier.read_bytes == SEGMENT + 2 * PAGE


def test_a_pins_chunks_are_checked(store, verifier, parts):
    store.pin("pin-a", chunks_of(store.manifest("a")))
    store.delete("a")
    assert owners_of(store.bucket, "pin-a") == {KEY.owner}
    store.bucket.put(parts["chunk"], flip(store.bucket.get(parts["chunk"])))
    assert parts["chunk"][-64:] in verifier.problem("pin-a")


def test_version_1_is_checked_and_is_damage_where_it_has_been_replaced(store, verifier):
    for name in ("a", "cache-a"):
        put_plain(store.bucket, name, b"a" * PAGE)
    assert not verifier.problem("a")
    store.keys.plain = False
    assert "not encrypted" in verifier.problem("a") and not verifier.problem("cache-a")


def test_an_object_that_is_deleted_meanwhile_is_not_damaged(store, verifier, parts, monkeypatch):
    def fetch_late(*arguments):
        store.bucket.delete_all(["objects/a", parts["chunk"]])
        return fetch(*arguments)

    fetch = store.fetch_chunk
    monkeypatch.setattr(store, "fetch_chunk", fetch_late)
    assert not verifier.problem("a")


def test_a_key_that_cannot_be_had_is_not_damage(store, verifier, parts):
    store.keys.down = True
    with pytest.raises(CaissonError, match="cannot be had"):
        verifier.problem("a")
