import itertools
import random

import pytest

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE, SEGMENT
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import chunk_key, owner_of
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.keys import SHARED
from caisson_vmm.store.manifests import CONTENT, chunks_of
from caisson_vmm.store.pieces import chunks_in
from caisson_vmm.store.upgrade import plain_ids, upgrade
from caisson_vmm.store.verify import Verifier
from tests.support.stored import KEY, flip, put_plain, read_back

CONTENTS = {
    "disk": random.Random(0).randbytes(SEGMENT + PAGE),
    "kernel": b"k" * PAGE,
    "template": b"t" * PAGE,
}
SPEC = MachineSpec(images={"kernel": "image-kernel", "template": "image-template"}, user="me")


@pytest.fixture
def store(any_store):
    for name, image_id in SPEC.images.items():
        put_plain(any_store.bucket, image_id, CONTENTS[name])
    for name in "ab":
        put_plain(any_store.bucket, name, CONTENTS["disk"], "disk", spec=SPEC)
    return any_store


def rewrite(store, object_id):
    with DiskSet(store.cache.root) as whole:
        return upgrade(store, Verifier(store, whole), object_id)


def files(store, object_id):
    manifest = store.manifest(object_id)
    assert manifest.spec.user == SPEC.user
    return {**manifest.files, **{name: store.image(manifest, name) for name in SPEC.images}}


def contents(store, object_id):
    found = {}
    for name, stored in files(store, object_id).items():
        store.unpack(stored, path := store.cache.root.parent / "out")
        found[name] = path.read_bytes()
        path.unlink()
    return found


def test_an_upgraded_object_needs_nothing_plain(store):
    assert sorted(plain_ids(store.bucket)) == ["a", "b"]
    assert rewrite(store, "a") > SEGMENT and rewrite(store, "b") == rewrite(store, "a") == 0
    assert not [*plain_ids(store.bucket)]
    store.keys.plain = False
    plain = [entry.key for entry in store.bucket.list("chunks") if entry.key[-65] == "/"]
    store.bucket.delete_all([*plain, "objects/image-kernel", "objects/image-template"])
    assert len(plain) == 4 and contents(store, "a") == contents(store, "b") == CONTENTS
    owners = {name: {*map(owner_of, chunks_in(file))} for name, file in files(store, "a").items()}
    assert owners == {"disk": {KEY.owner}, "template": {KEY.owner}, "kernel": {SHARED}}


def test_it_can_be_cut_short_at_every_write(store, monkeypatch):
    put = FolderBucket.put
    for allowed in itertools.count():
        writes = itertools.count()

        def cut(*arguments, writes=writes, allowed=allowed):
            if next(writes) >= min(allowed, 1):
                raise InterruptedError
            put(*arguments)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(FolderBucket, "put", cut)
                rewrite(store, "a")
        except InterruptedError:
            assert contents(store, "a") == CONTENTS
        else:
            break
    store.collect_garbage(())
    assert allowed == 7 and contents(store, "a") == contents(store, "b") == CONTENTS


def test_a_damaged_object_is_left_as_it_is(store):
    before, key = (
        store.bucket.get("objects/a"),
        chunk_key(next(iter(chunks_of(store.manifest("a"))))),
    )
    store.bucket.put(key, flip(store.bucket.get(key)))
    with pytest.raises(CorruptError, match=key[-64:]):
        rewrite(store, "a")
    assert store.bucket.get("objects/a") == before


def test_a_damaged_encrypted_image_is_mended_from_the_plain_one(store):
    rewrite(store, "a")
    (chunk,) = chunks_in(files(store, "a")["template"])
    store.bucket.put(chunk_key(chunk), b"damaged")
    rewrite(store, "b")
    assert contents(store, "a") == contents(store, "b") == CONTENTS


@pytest.mark.parametrize("of_the_root", [False, True])
def test_only_a_template_of_the_root_scope_becomes_shared(store, of_the_root):
    put_plain(store.bucket, "t", b"t" * PAGE, spec=MachineSpec(shared_template=not of_the_root))
    if of_the_root:
        store.keys.for_object = lambda _: store.keys.shared()
    rewrite(store, "t")
    assert store.manifest("t").spec.shared_template == of_the_root


def test_a_forged_image_takes_no_name_that_others_use(store, tmp_path):
    rewrite(store, "a")
    upgraded = store.manifest("a")
    store.delete(upgraded.image_objects["kernel"])
    put_plain(store.bucket, "image-kernel", forged := b"f" * PAGE)
    rewrite(store, "b")
    assert contents(store, "b")["kernel"] == forged, "the control: version 1 can be forged"
    with pytest.raises(CorruptError, match="is missing"):
        store.image(upgraded, "kernel")
    (tmp_path / "own").write_bytes(CONTENTS["kernel"])
    own = store.put_image("image-kernel", tmp_path / "own", store.keys.shared())
    assert read_back(store, own, tmp_path / "back", CONTENT) == CONTENTS["kernel"]


def test_a_reader_that_meets_the_upgrade_is_not_refused(store, monkeypatch):
    def upgraded_meanwhile(_):
        monkeypatch.undo()
        rewrite(store, "a")
        return False

    monkeypatch.setattr(store.keys, "may_be_plain", upgraded_meanwhile)
    assert store.manifest("a").format_version == 2
