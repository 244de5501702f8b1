"""Templates as the store has them."""

import tempfile
from pathlib import Path

from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm.host.sparse import data_ranges
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.manifests import CONTENT
from tests.support.keys import FixedKeys, key_from_vault


def latest_template(home):
    """The object of the one that was booted last."""
    record = max((home.state("vmm") / "bases").glob("*/record"), key=lambda x: x.stat().st_mtime)
    return BaseRecord.FromString(record.read_bytes()).template.removeprefix("@")


def open_store(home, folder):
    """It has only the root scope's keys."""
    objects = LocalObjects(home.path / "store", FixedKeys(), ChunkCache(folder / "cache", 0))
    objects.keys.by_id = lambda wanted: key_from_vault(home, wanted)
    return objects


def raw_disk(objects, object_id):
    """All of it but the holes."""
    with tempfile.NamedTemporaryFile() as file:
        objects.fill(objects.manifest(object_id).files[CONTENT], Path(file.name))
        parts = []
        for start, end in list(data_ranges(file.fileno())):
            file.raw.seek(start)
            parts.append(file.raw.read(end - start))
    return b"".join(parts)
