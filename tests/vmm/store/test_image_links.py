"""Which of a worker's files a snapshot takes for its images."""

from types import SimpleNamespace

import pytest

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Manifest, ServedFile
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.model.pages import PAGE
from caisson_vmm.serving.files import File
from caisson_vmm.snapshots.cache import SnapshotCache
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.upgrade import upgrade
from caisson_vmm.store.verify import Verifier
from tests.support.keys import FixedKeys
from tests.support.stored import KEY, local_store, noise, put_plain

SPEC = MachineSpec(images={"template": "image-t"})


@pytest.fixture
def store(tmp_path):
    (tmp_path / "holder").mkdir()
    noise(tmp_path / "holder/template", 1, PAGE)
    return local_store(tmp_path)


async def open_images(store, tmp_path, held, served=None):
    """Gives the spec that its machines get, and whether the holder's file was linked."""
    manifest, spec, target = store.manifest("a"), MachineSpec(), tmp_path / "template"
    spec.CopyFrom(manifest.spec)
    file = served and File(tmp_path, ServedFile(content=served))
    serving = SimpleNamespace(files=SimpleNamespace(at=lambda _: file), fetcher=None)
    holders = [BootSource(tmp_path / "holder", held)]
    cache = SnapshotCache(tmp_path, store, serving, None, lambda: holders)
    target.unlink(missing_ok=True)
    to_serve = await cache._images(manifest, spec, tmp_path)
    assert bool(to_serve) != target.exists()
    return spec, target.exists()


@pytest.mark.parametrize(
    ("key", "linked"),
    [(KEY, True), (FixedKeys().shared(), True), (FixedKeys("b").for_object(""), False)],
    ids=["own", "shared", "another tenant's"],
)
async def test_a_file_of_another_tenants_chunks_is_not_linked(store, tmp_path, key, linked):
    image = store.put_image("image-t", tmp_path / "holder/template", KEY)
    store.publish("a", Manifest(spec=SPEC, image_objects={"template": image}), KEY)
    served = store.put("held", noise(tmp_path / "f", 1, PAGE), key).files["f"]
    assert await open_images(store, tmp_path, SPEC, served) == (SPEC, linked)


async def test_an_image_of_version_1_shares_an_id_only_with_the_same_content(store, tmp_path):
    put_plain(store.bucket, "a", b"a" * PAGE, "disk", spec=SPEC)
    put_plain(store.bucket, "image-t", b"f" * PAGE)
    forged, linked = await open_images(store, tmp_path, SPEC)
    assert forged != SPEC and not linked
    assert await open_images(store, tmp_path, forged) == (forged, True)

    put_plain(store.bucket, "image-t", b"t" * PAGE)
    genuine, linked = await open_images(store, tmp_path, forged)
    assert genuine not in (SPEC, forged) and not linked
    with DiskSet(tmp_path) as whole:
        upgrade(store, Verifier(store, whole), "a")
    assert store.manifest("a").spec == genuine
