"""How much of a drive waits in the host's page cache, and when a writer makes way for a flush."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from caisson_lib.settings import parse_settings
from caisson_vmm.host import served
from caisson_vmm.host.sparse import make_empty
from caisson_vmm.pager import writeback
from caisson_vmm.pager.writeback import FLUSHING_SECONDS, SMALL_BATCH_BYTES, HostDisk, Writeback
from caisson_vmm.serving import drives
from tests.support.installation import wait_for

MIB = 1 << 20
WRITER, QUIET = 1001, 1002


def new_drive(host, name):
    make_empty(empty := host.folder / f"empty-{name}", 64 * MIB)
    host.call(host.serving.files.copy_drive(empty, path := host.folder / name))
    return path


def restart(host, dirty_mib):
    host.serving.pager.may_stop = True
    host.stop_vmm()
    host.settings = parse_settings(host.home, f"vmm.disk_dirty_mib = {dirty_mib}", {})
    host.start_vmm()


def dirty_after_writing(path, mib):
    """The kernel counts the dirty pages that a truncation drops."""

    def dropped():
        return int(re.findall(r"cancelled\S+ (\d+)", Path("/proc/thread-self/io").read_text())[0])

    with open(path, "r+b", 0) as file:
        for _ in range(mib):
            file.write(bytes(MIB))
    size, before = served.backing(path).stat().st_size, dropped()
    os.truncate(served.backing(path), 0)
    os.truncate(served.backing(path), size)
    return dropped() - before


def test_a_drive_has_no_more_dirty_than_the_setting_allows(host):
    restart(host, dirty_mib=8)
    assert dirty_after_writing(new_drive(host, "bounded"), 23) <= 8 * MIB
    restart(host, dirty_mib=0)
    unbounded = new_drive(host, "unbounded")
    # Another program's sync can empty the cache at any moment.
    wait_for(lambda: dirty_after_writing(unbounded, 23) > 8 * MIB, "the control", 30)


def test_the_vmm_learns_of_reads_writes_and_flushes(host):
    path = new_drive(host, "drive")
    assert drives.traffic(path) == (0, 0)
    with open(path, "r+b", 0) as file:
        file.write(bytes(8192))
        file.read(512)
        os.fsync(file.fileno())
    wait_for(lambda: drives.traffic(path) == (8192 + 512, 3), "the counts", 30)
    assert drives.traffic(host.folder / "empty-drive") is None


class Watched:
    """One drive, with a clock that the test moves, and a count of the drive's own flushes."""

    def __init__(self, path, monkeypatch):
        self.now, self.flushes, self.disk = 0.0, 0, HostDisk(16 * MIB)
        path.touch()
        self.drive = Writeback(path, self.disk)
        monkeypatch.setattr(writeback, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(writeback, "os", SimpleNamespace(fdatasync=self._flush))

    def _flush(self, _):
        assert self.disk.turn.locked()
        self.flushes += 1

    def flushes_in(self, mib):
        self.flushes = 0
        for _ in range(mib):
            self.drive.note_write(WRITER, MIB)
        return self.flushes


@pytest.fixture
def watched(tmp_path, monkeypatch):
    return Watched(tmp_path / "data", monkeypatch)


def test_a_writer_takes_small_turns_only_while_another_vm_flushes(watched):
    watched.disk.note_flush(WRITER)
    assert watched.flushes_in(32) == 0
    for uid in (QUIET, WRITER, WRITER):
        watched.disk.note_flush(uid)
    assert watched.flushes_in(32) == 32 * MIB // SMALL_BATCH_BYTES
    watched.now += FLUSHING_SECONDS
    assert watched.flushes_in(32) == 0


def test_a_vm_that_writes_now_and_then_takes_no_turns(watched):
    for _ in range(10):
        watched.now += 5
        watched.disk.note_flush(QUIET)
        assert watched.flushes_in(1) == 0
    assert watched.flushes_in(32) > 0
