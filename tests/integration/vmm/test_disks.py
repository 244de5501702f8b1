"""Copy-on-write disks, and a worker whose own disk fills up."""

import os
import shutil
import subprocess

import pytest

from caisson import Client, Sandbox, errors
from caisson_vmm import layout
from caisson_vmm.sparse import clone, make_empty
from tests.support.filesystem import fill, on_filesystem
from tests.support.installation import Installation, wait_for

MIB = 1 << 20
SETTINGS = {"scheduler": {"pool_size": 0}, "vmm": {"disk_reserve_mib": 256}}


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


def test_a_worker_on_btrfs_reflinks_disks_and_outlasts_a_full_disk(tmp_path):
    def check(folder):
        # The database is on the same disk, as it is by default.
        with Installation(SETTINGS, parent=folder) as caisson:
            database = caisson.pid("postgres")
            client = Client(caisson.url, caisson.api_key)
            box = Sandbox.create(memory=256, client=client)
            volumes = {"/data": client.volumes.create("data", size=1024)}
            hog = Sandbox.create(memory=256, volumes=volumes, client=client)
            assert is_shared(layout.machines_folder(caisson.home) / box.id / layout.DISK)
            box.snapshot()
            written = box.run("head -c 40M /dev/urandom > /dev/shm/x; cksum /dev/shm/x").stdout
            counter = box.processes.start("sleep 10000")

            # There is room for some of it, above the half of the reserve that is kept.
            filler = fill(folder, leave_mib=128 + 16)
            with pytest.raises(errors.DiskFullError, match="disk is full"):
                box.suspend()
            for call in (box.rollback, lambda: Sandbox.create(memory=256, client=client)):
                with pytest.raises(errors.DiskFullError):
                    call()
            assert box.refresh().state == "running"
            assert box.run("cksum /dev/shm/x").stdout == written

            writer = hog.processes.start("cat /dev/urandom > /data/big")
            wait_for(lambda: hog.refresh().state == "paused", "the pause")
            assert shutil.disk_usage(folder).free > 0
            assert box.run("cksum /dev/shm/x").stdout == written
            assert [each.pid for each in hog.processes.list()] == [writer.pid]
            caisson.cli("rm", "--discard-volume-changes", hog.id)
            filler.unlink()

            os.sync()
            box.suspend()
            assert box.run("cksum /dev/shm/x").stdout == written
            box.run(f"kill {counter.pid}", check=True)
            assert caisson.pid("postgres") == database

    on_filesystem(tmp_path, "btrfs", 4096, check)
