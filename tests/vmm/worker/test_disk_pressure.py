"""Whom the disk guard pauses, and which parts of a drive are freed."""

import asyncio
import os
import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.settings.vmm import VmmSettings
from caisson_proto.guest.v1.agent_pb2 import ListFreeSpaceResponse
from caisson_vmm.host import layout
from caisson_vmm.machines import reclaim
from caisson_vmm.machines.control import RUNNING
from caisson_vmm.worker import disk_pressure

MIB = 1 << 20
PAGE = 4096

ranges = (
    st.sets(st.integers(0, 60)).map(sorted).map(lambda b: [*zip(b[::2], b[1::2], strict=False)])
)


async def test_one_that_fills_a_read_only_volume_is_the_one_paused(tmp_path, monkeypatch):
    machines = MagicMock(frozen=False)
    both = [MagicMock(folder=tmp_path / name, state=RUNNING) for name in ("hog", "idle")]
    machines.__iter__.side_effect = both.__iter__
    for machine in both:
        machine.removed = False
        machine.control.configure_mock(waits_for_disk=False, must_halt=False)
        machine.folder.mkdir()
        for name in layout.WRITABLE:
            (machine.folder / name).touch()
    monkeypatch.setattr(disk_pressure, "has_reflinks", lambda _: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20 * MIB))
    guard = disk_pressure.DiskGuard(machines, Tasks(), tmp_path, VmmSettings(disk_reserve_mib=32))
    await guard.watch()
    (both[0].folder / layout.VOLUMES[0]).write_bytes(os.urandom(9 * MIB))
    await guard.watch()
    assert [machine.control.wait_for_disk.called for machine in both] == [True, False]


@given(ranges, ranges)
def test_an_overlap_is_what_both_cover(first, second):
    def covered(ranges):
        return [point for start, end in ranges for point in range(start, end)]

    both = sorted(set(covered(first)) & set(covered(second)))
    assert covered(reclaim.overlap(first, second)) == both


@given(st.lists(st.integers(0, 12), max_size=4), st.integers(0, 12), st.integers(0, 5))
def test_a_page_of_extents_is_refused_or_lies_ahead_within_the_drive(bounds, following, start):
    page = ListFreeSpaceResponse(bounds=bounds, next=following)
    try:
        extents = reclaim.extents_in(page, start, 10)
    except CaissonError:
        return
    assert [bound for extent in extents for bound in extent] == bounds == sorted(bounds)
    assert all(start <= bound <= (following or 10) for bound in bounds)
    assert not following or start < following <= 10


class Guest:
    """Calls its second and fourth pages free, in two answers."""

    async def call(self, request):
        if request.start:
            return ListFreeSpaceResponse(bounds=[3 * PAGE, 4 * PAGE])
        return ListFreeSpaceResponse(bounds=[PAGE, 2 * PAGE], next=2 * PAGE)


@pytest.mark.parametrize("since", ["nothing", "a write", "a write and another scan"])
def test_a_drive_that_was_written_since_its_scan_is_left_alone(tmp_path, since):
    def scan():
        return asyncio.run(
            reclaim.scan(Guest(), reclaim.writable_drives(tmp_path, []), 60, commit=False)
        )

    drive, data = tmp_path / layout.DISK, b"x" * PAGE
    drive.write_bytes(data * 5)
    found = scan()
    assert not reclaim.is_written(drive)
    if since != "nothing":
        with open(drive, "r+b") as file:
            os.pwrite(file.fileno(), data, PAGE)
        assert reclaim.is_written(drive)
    if "another" in since:
        scan()
    freed = reclaim.punch_holes(found, 60)
    left = bytes(PAGE) if since == "nothing" else data
    assert drive.read_bytes() == data + left + data + left + data
    assert freed == (2 * PAGE if since == "nothing" else 0)
