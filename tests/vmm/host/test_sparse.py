"""Copy-on-write disks."""

import os
import subprocess

import pytest

from caisson_vmm.host.sparse import clone, make_empty
from tests.support.filesystem import on_filesystem

pytestmark = pytest.mark.root

MIB = 1 << 20


def is_shared(path):
    extents = subprocess.run(["filefrag", "-sv", path], capture_output=True, text=True, check=True)
    return "shared" in extents.stdout


@pytest.mark.parametrize(("kind", "reflinked"), [("btrfs", True), ("ext4", False)])
def test_a_clone_is_a_reflink_or_a_sparse_copy(tmp_path, kind, reflinked):
    def check(folder):
        old, new, data = folder / "old", folder / "new", os.urandom(8 * MIB)
        make_empty(old, 1024 * MIB)
        with open(old, "r+b") as file:
            os.pwrite(file.fileno(), data, 100 * MIB)
        clone(old, new)
        assert is_shared(new) == reflinked
        assert new.stat().st_size == 1024 * MIB and new.stat().st_blocks * 512 < 9 * MIB
        with open(new, "r+b") as copy, open(old, "rb") as original:
            assert os.pread(copy.fileno(), len(data), 100 * MIB) == data
            os.pwrite(copy.fileno(), b"changed", 100 * MIB)
            assert os.pread(original.fileno(), len(data), 100 * MIB) == data

    on_filesystem(tmp_path, kind, 256, check)
