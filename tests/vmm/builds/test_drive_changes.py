"""A real ext4, changed by debugfs and stored as its changes."""

import random
import re
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.builds.cache import BuildCache
from caisson_vmm.builds.drive_changes import DriveChanges
from caisson_vmm.images.disks import format_disk, grow_disk, pack_disk
from caisson_vmm.model.ext4 import without_free
from caisson_vmm.model.pages import PAGE, pages_in, without
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.pieces import chunks_in
from tests.support.keys import FixedKeys


def output(*argv):
    return subprocess.run(argv, check=True, capture_output=True, env={"PATH": "/usr/sbin"}).stdout


class Drive:
    def __init__(self, path):
        self.path, folder = path, path.parent
        objects = LocalObjects(folder / "store", FixedKeys(), ChunkCache(folder / "cache", 0))
        self.cache = BuildCache(objects, "team")
        self.changes = DriveChanges(path)

    def do(self, command):
        output("debugfs", "-w", "-R", command, self.path)

    def write(self, name, content):
        (source := self.path.with_name("source")).write_bytes(content)
        self.do(f"write {source} {name}")

    def capture(self):
        """Gives its chunks, and a checked copy from the store."""
        stored = self.cache.put("disk", self.changes.delta())
        self.changes = DriveChanges(self.path, stored)
        (copy := self.path.with_name("copy")).unlink(missing_ok=True)
        self.cache.objects.unpack(stored, copy)
        output("e2fsck", "-fn", copy)
        return chunks_in(stored), copy


@pytest.fixture(params=["new", "built in"])
async def drive(request, tmp_path, needs_root):
    if request.param == "new":
        await format_disk(tmp_path / "drive", 130, journal=False)
    else:
        (tmp_path / "tree").mkdir()
        await grow_disk(await pack_disk(tmp_path / "tree", tmp_path / "drive"), 130)
    return Drive(tmp_path / "drive")


def test_a_change_costs_its_size_and_a_deleted_file_is_gone_until_it_is_back(drive):
    large, small = (random.Random(size).randbytes(size) for size in (8 << 20, 1 << 20))
    drive.write("large", large)
    before, _ = drive.capture()
    drive.write("small", small)
    after, copy = drive.capture()
    added = sum(size for name, size in after.items() if name not in before)
    assert len(small) <= added < 1.1 * len(small)
    assert small[:PAGE] in copy.read_bytes()

    drive.do("rm small")
    _, copy = drive.capture()
    assert small[:PAGE] in drive.path.read_bytes() and small[:PAGE] not in copy.read_bytes()

    # Into the same blocks, which the drive never lost.
    drive.write("small", small)
    _, copy = drive.capture()
    assert output("debugfs", "-R", "cat small", copy) == small
    assert output("debugfs", "-R", "cat large", copy) == large


def test_the_free_blocks_are_those_that_dumpe2fs_lists(drive):
    for name in "abc":
        drive.write(name, name.encode() * 300_000)
    drive.do("rm b")
    listed = " ".join(re.findall("  Free blocks: (.*)", output("dumpe2fs", drive.path).decode()))
    runs = re.findall(r"(\d+)(?:-(\d+))?", listed)
    free = pages_in((int(first) * PAGE, (int(last or first) + 1) * PAGE) for first, last in runs)
    disk = drive.path.read_bytes()
    every = pages_in([(0, len(disk))])
    used = without_free(every, lambda n: disk[n * PAGE : (n + 1) * PAGE], len(disk) // PAGE)
    assert used == without(every, free)


@given(st.binary(max_size=64), st.sampled_from([0, 0x80, 0x10]), st.integers(0, 3), st.data())
def test_a_hostile_disk_is_read_only_within_itself(descriptor, features, blocks, data):
    first = bytearray(PAGE)
    struct.pack_into("<I", first, 1024 + 0x4, data.draw(st.integers(0, 2**32 - 1)))
    struct.pack_into("<III", first, 1024 + 0x18, 2, 2, 8 * PAGE)
    struct.pack_into("<H", first, 1024 + 0x38, 0xEF53)
    struct.pack_into("<I", first, 1024 + 0x60, features)
    struct.pack_into("<H", first, 1024 + 0xFE, data.draw(st.sampled_from([0, 1, 64, 65535])))
    disk = [bytes(first), descriptor.ljust(PAGE, b"\0"), bytes(PAGE)][:blocks]
    pages = {0: 7, 64: 1, 1 << 30: 1}
    assert not without(without_free(pages, disk.__getitem__, blocks), pages)
