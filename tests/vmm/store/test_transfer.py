import pytest

from caisson_vmm.model.pages import PAGE
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.transfer import CopyResult, copy_all
from tests.support.stored import KEY, flip, local_store, put_plain


@pytest.fixture
def source(tmp_path):
    put_plain(bucket := FolderBucket(tmp_path / "v1"), "a", b"a" * PAGE)
    return bucket


@pytest.fixture
def target(tmp_path):
    return FolderBucket(tmp_path / "target")


def test_a_damaged_plain_chunk_is_not_copied(source, target):
    (chunk,) = source.list("chunks")
    source.put(chunk.key, flip(source.get(chunk.key)))
    (result,) = copy_all(source, target)
    assert chunk.key[-64:] in result.damage and not target.exists("objects/a")


def test_an_encrypted_object_replaces_its_plain_copy_and_never_the_reverse(
    source, target, tmp_path
):
    assert [*copy_all(source, target)] == [CopyResult("a", copied=True)]
    store = local_store(tmp_path)
    store.publish("a", store.manifest("a"), KEY)
    assert [*copy_all(target, source)] == [CopyResult("a")]
    assert [*copy_all(source, target)] == [CopyResult("a", copied=True)]
    assert target.get("objects/a") == source.get("objects/a")
