"""Whoever can read or write the store learns nothing, and has nothing of theirs accepted."""

import hashlib
import random

import pytest
import zstandard

from caisson_proto.vmm.v1.storage_pb2 import (
    MachineSpec,
    Manifest,
    References,
    SealedManifest,
    WorkingSet,
)
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.model.pages import PAGE, SEGMENT
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.chunks import CHUNKS, chunk_key, owner_of
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.images import is_shared
from caisson_vmm.store.manifests import CONTENT, chunks_of, encode, object_key
from tests.support.keys import FixedKeys
from tests.support.stored import KEY, flip, local_store, noise, put_plain, put_snapshot, read_back

OTHER = FixedKeys("b").for_object("")


@pytest.fixture
def store(tmp_path):
    return local_store(tmp_path, FixedKeys(plain=False))


@pytest.fixture
def bucket(store):
    return FolderBucket(store.root)


def with_checksum(message):
    return hashlib.sha256(body := message.SerializeToString()).digest() + body


def test_neither_keys_nor_values_show_the_content(store, bucket, tmp_path):
    content = random.Random(1).randbytes(SEGMENT)
    signs = [content[:32], b"a variable", hashlib.sha256(content).hexdigest().encode()]
    spec = MachineSpec(env={"NAME": "a variable"})

    def shown():
        entries = [entry for folder in (CHUNKS, "objects") for entry in bucket.list(folder)]
        whole = b"".join(entry.key.encode() + bucket.get(entry.key) for entry in entries)
        return [sign in whole for sign in signs]

    (tmp_path / "f").write_bytes(content)
    store.put("new", {"f": Delta.of_file(tmp_path / "f")}, KEY, spec)
    assert not any(shown())
    put_plain(bucket, "old", content, spec=spec)
    assert all(shown())


def test_tenants_share_no_chunk_even_of_an_object_that_one_copies(store, tmp_path):
    files = noise(tmp_path / "f", 1)
    ours, again = (chunks_of(store.put(name, files, KEY)) for name in ("ours", "again"))
    theirs = chunks_of(store.put("theirs", files, OTHER))
    copied = chunks_of(store.publish("copied", store.manifest("ours"), OTHER))
    assert ours == again
    assert not {name[-32:] for name in ours} & {name[-32:] for name in theirs}
    store.keys.erased.add(KEY.owner)
    assert {*map(owner_of, copied)} == {OTHER.owner}
    assert read_back(store, "copied", tmp_path / "back") == (tmp_path / "f").read_bytes()
    with pytest.raises(CorruptError, match="erased"):
        store.manifest("ours")


@pytest.mark.parametrize("attack", ["changed", "cut", "swapped", "plain"])
def test_a_chunk_that_is_not_the_one_written_is_refused(store, bucket, tmp_path, attack):
    first, second = chunks_of(store.put("a", noise(tmp_path / "f", 1, 2 * SEGMENT), KEY))
    right = bucket.get(chunk_key(first))
    wrong = {
        "changed": flip(right),
        "cut": right[:-1],
        "swapped": bucket.get(chunk_key(second)),
        "plain": zstandard.compress(bytes(SEGMENT)),
    }
    bucket.put(chunk_key(first), wrong[attack])
    with pytest.raises(CorruptError, match="is not what was written"):
        read_back(store, "a", tmp_path / "back")
    bucket.put(chunk_key(first), right)
    assert read_back(store, "a", tmp_path / "back") == (tmp_path / "f").read_bytes()


@pytest.mark.parametrize("attack", ["body", "references", "key", "earlier"])
def test_a_manifest_that_is_not_the_one_written_is_refused(store, bucket, tmp_path, attack):
    for seed, name in enumerate(("earlier", "a")):
        store.put(name, noise(tmp_path / name, seed), KEY)
    sealed = SealedManifest.FromString(bucket.get(object_key("a"))[32:])
    # The control: the attacker can make the checksum.
    bucket.put(object_key("a"), with_checksum(sealed))
    assert store.manifest("a").files
    match attack:
        case "body":
            sealed.body = flip(sealed.body)
        case "references":
            sealed.references = References(chunks=[b"x"]).SerializeToString()
        case "key":
            sealed.key_id = OTHER.id
        case "earlier":
            sealed.ParseFromString(bucket.get(object_key("earlier"))[32:])
    bucket.put(object_key("a"), with_checksum(sealed))
    with pytest.raises(CorruptError, match="is not what was written"):
        store.manifest("a")


def test_version_1_opens_only_where_an_earlier_release_wrote_it(store, bucket, tmp_path):
    put_plain(bucket, "a", content := b"x" * SEGMENT)
    with pytest.raises(CorruptError, match="not encrypted"):
        store.manifest("a")
    store.keys.plain = True
    assert read_back(store, "a", tmp_path / "back", CONTENT) == content


def test_a_plain_manifest_cannot_name_a_tenants_chunks(store, bucket, tmp_path):
    store.keys.plain = True
    theirs = store.put("theirs", noise(tmp_path / "f", 1), OTHER)
    bucket.put(object_key("a"), with_checksum(Manifest(format_version=1, files=theirs.files)))
    with pytest.raises(CorruptError, match="cannot be read"):
        store.manifest("a")


def test_a_plain_snapshot_has_only_plain_images(store, bucket, tmp_path):
    store.keys.plain = True
    noise(tmp_path / "f", 1, PAGE)
    theirs = store.put_image("image-b", tmp_path / "f", OTHER)
    put_plain(bucket, "a", b"a" * PAGE, spec=MachineSpec(images={"template": theirs}))
    with pytest.raises(CorruptError, match="not under a key"):
        store.image(store.manifest("a"), "template")
    put_plain(bucket, theirs, b"b" * PAGE)
    assert store.image(store.manifest("a"), "template").segments


@pytest.mark.parametrize(
    "images", [{"template": "theirs"}, {"template": "image-/../theirs"}, {"../a": "image-a"}]
)
def test_a_plain_snapshot_names_nothing_else_as_an_image(store, bucket, images):
    store.keys.plain = True
    put_plain(bucket, "a", b"a" * PAGE, spec=MachineSpec(images=images))
    with pytest.raises(CorruptError, match="cannot be read"):
        store.manifest("a")


def test_no_images_name_is_a_path(store):
    store.put("a", {}, KEY, MachineSpec(images={"../a": "image-a"}))
    with pytest.raises(CorruptError, match="cannot be read"):
        store.manifest("a")


def test_a_plain_template_claims_no_others_base(store, bucket):
    store.keys.plain = True
    put_plain(bucket, "a", b"a" * PAGE, build_key="theirs")
    assert not store.manifest("a").build_key


@pytest.mark.parametrize("key", [KEY, FixedKeys().shared()], ids=["a tenant's", "shared"])
def test_whoever_has_one_key_cannot_name_what_is_under_another(store, bucket, tmp_path, key):
    files = noise(tmp_path / "f", 1, PAGE)
    theirs, image = store.put("b", files, OTHER), store.put_image("image-b", tmp_path / "f", OTHER)
    bucket.put(object_key("a"), encode("a", theirs, key))
    with pytest.raises(CorruptError, match="chunks of another key"):
        store.manifest("a")
    put_snapshot(store, "a", {}, image, key)
    with pytest.raises(CorruptError, match="not under a key"):
        store.image(store.manifest("a"), "kernel")
    # The control: with a later version of the owner's key, both open.
    theirs.image_objects["kernel"] = image
    bucket.put(object_key("a"), encode("a", theirs, FixedKeys("b", version=2).for_object("a")))
    assert store.image(store.manifest("a"), "kernel") == store.manifest("a").files["f"]


def test_another_snapshots_working_set_counts_as_none(store, bucket, tmp_path):
    store.put("a", noise(tmp_path / "f", 1), KEY)
    store.put_working_set("a", hint := WorkingSet(files={"f": {"segments": [1, 0]}}), KEY)
    bucket.copy("hints/a", "hints/b")
    assert (store.working_set("a"), store.working_set("b")) == (hint, None)


@pytest.mark.parametrize(
    ("template", "for_all", "shared"),
    [("a" * 64, False, True), ("a" * 20, True, True), ("a" * 20, False, False)]
    + [(f"{'a' * length}-{'b' * 64}", False, length == 64) for length in (20, 64)],
)
def test_only_what_all_may_start_from_is_under_the_shared_key(template, for_all, shared):
    spec = MachineSpec(images={"template": f"image-{template}"}, shared_template=for_all)
    assert is_shared(spec, "kernel")
    assert is_shared(spec, "template") == is_shared(spec, "base-memory") == shared
