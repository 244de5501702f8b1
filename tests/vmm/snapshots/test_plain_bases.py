"""Bases that were made from a template before the store's upgrade encrypted it."""

from types import SimpleNamespace

from caisson_lib.base.home import Home
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings import parse_settings
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm.host import layout
from caisson_vmm.machines.boot_source import BootSource
from caisson_vmm.model.pages import PAGE
from caisson_vmm.snapshots.bases import Bases
from caisson_vmm.store.disk_set import DiskSet
from caisson_vmm.store.manifests import object_key
from caisson_vmm.store.upgrade import upgrade
from caisson_vmm.store.verify import Verifier
from tests.support.stored import local_store, put_plain


async def test_a_damaged_manifest_does_not_keep_the_other_bases(tmp_path):
    store, names = local_store(tmp_path / "store"), ("damaged", "upgraded", "plain")
    for name in names:
        put_plain(store.bucket, name, b"d" * PAGE)
    with DiskSet(store.cache.root) as whole:
        upgrade(store, Verifier(store, whole), "upgraded")
    store.bucket.put(object_key("damaged"), b"not a manifest")

    async with Tasks() as tasks:
        bases = Bases(parse_settings(Home(tmp_path), "", {}), *[None] * 4, tasks, None, None)
        await bases.drop_outdated()
        bases.objects = store
        bases.files = SimpleNamespace(at=lambda _: SimpleNamespace(chunks=[bytes(32)]))
        for name in names:
            (folder := tmp_path / name).mkdir()
            (folder / layout.RECORD).touch()
            record = BaseRecord(template=f"@{name}")
            bases._keep(BootSource(folder, record.spec), record)
        await bases.drop_plain()
        assert [base.folder.name for base in bases] == ["plain"]
