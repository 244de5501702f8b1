import pytest

from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.shared import SharedObjects
from tests.support.keys import FixedKeys
from tests.support.seaweedfs import seaweedfs  # noqa: F401
from tests.support.stored import GRACE, local_store


@pytest.fixture(params=["own", "shared"])
def any_store(request, tmp_path):
    """Each kind of store, over a folder."""
    if request.param == "own":
        return local_store(tmp_path)
    cache = ChunkCache(tmp_path / "cache", 1 << 30)
    return SharedObjects(FolderBucket(tmp_path / "v1"), FixedKeys(), cache, GRACE, clock=lambda: 0)
