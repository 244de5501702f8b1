"""Sandboxes on a worker whose disk runs short, by their own doing or by someone else's."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from caisson import Client, Sandbox, errors
from caisson_vmm.host import layout, served
from tests.support.filesystem import fill, on_filesystem
from tests.support.installation import Installation, wait_for
from tests.support.size import only_full
from tests.vmm.host.test_sparse import is_shared

pytestmark = pytest.mark.vm

MIB = 1 << 20
SETTINGS = {
    "scheduler": {"pool_size": 0, "reconcile_seconds": 0.5, "default_memory_mib": 256},
    "vmm": {"disk_reserve_mib": 256},
}
# Each line is on the disk before the next is written. Any error ends it.
LOGGER = (
    "import os, time\n"
    "log = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_SYNC)\n"
    "while not os.path.exists('enough'):\n"
    "    assert os.write(log, b'x' * 8192) == 8192\n"
    "    time.sleep(0.05)"
)


def await_state(box, state):
    wait_for(lambda: box.refresh().state == state, f"the state {state}")


def connect_through_e2b(caisson, box):
    return caisson.http.post(f"/sandboxes/{box.id}/connect", json={"timeout": 3600})


def a_save_that_does_not_fit_changes_nothing(folder, box):
    box.snapshot()
    written = box.run("head -c 40M /dev/urandom > /dev/shm/x; cksum /dev/shm/x").stdout
    # There is room for some of it, above the half of the reserve that is kept.
    filler = fill(folder, leave_mib=128 + 16)
    with pytest.raises(errors.DiskFullError, match="disk is full"):
        box.suspend()
    for call in (box.rollback, lambda: Sandbox.create(client=box.client)):
        with pytest.raises(errors.DiskFullError):
            call()
    assert box.refresh().state == "running"
    assert box.run("cksum /dev/shm/x; rm /dev/shm/x").stdout == written
    filler.unlink()


def a_hog_is_paused_and_goes_on_once_it_is_cleaned_up(caisson, folder, hog, neighbour):
    filler = fill(folder, leave_mib=256 + 70)
    writer = hog.processes.start("exec dd if=/dev/zero of=/data/big bs=1M oflag=direct")
    await_state(hog, "paused")
    # It stops just under the reserve, and btrfs's figure for free space wavers by more than that.
    with filler.open("r+b") as file:
        os.posix_fallocate(file.fileno(), filler.stat().st_size, 16 * MIB)
    await_state(hog, "paused")
    assert "disk is nearly full" in hog.info.state_reason
    for call in (hog.resume, lambda: hog.run("true")):
        with pytest.raises(errors.DiskFullError, match="goes on when there is room"):
            call()
    assert caisson.http.get(f"/sandboxes/{hog.id}").json()["state"] == "paused"
    assert "goes on when there is room" in connect_through_e2b(caisson, hog).json()["message"]
    neighbour.run("head -c 12M /dev/zero > modest; sync", check=True)
    assert (hog.refresh().state, neighbour.refresh().state) == ("paused", "running")

    hog.snapshot()
    assert [entry.name for entry in hog.files.list("/data")] == ["big"]
    hog.files.remove("/data/big")
    writer.kill()
    await_state(hog, "running")
    wait_for(lambda: shutil.disk_usage(folder).free > 256 * MIB, "its space")
    events = [(each.kind, "disk" in each.detail) for each in hog.events()]
    assert ("paused", True) in events and events[-1] == ("resumed", True)
    filler.unlink()


def take_the_ballast_too(caisson, folder):
    def holds_ballast():
        with suppress(FileNotFoundError):
            files = (link.stat() for link in Path(f"/proc/{caisson.pid('vmm')}/fd").iterdir())
            return any(not file.st_nlink and file.st_size == 128 * MIB for file in files)

    wait_for(holds_ballast, "the ballast")
    filler = fill(folder, leave_mib=56)
    wait_for(lambda: shutil.disk_usage(folder).free > 128 * MIB, "the ballast's space")

    def take_more():
        """btrfs refuses a request for nearly all that it calls free."""
        subprocess.run(["sync", "--file-system", folder], check=True)
        if (free := shutil.disk_usage(folder).free) < 30 * MIB:
            return True
        with open(filler, "ab") as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), file.tell(), free // 3)
        return False

    wait_for(take_more, "a nearly full disk", 120)
    return filler


def take_the_last_byte(folder):
    filler = fill(folder, leave_mib=2)
    with open(filler, "ab", 0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    return filler


def no_write_fails_when_someone_else_fills_the_disk(caisson, folder, writer, other, guarded):
    writer.run("rm -f log enough")
    logger = writer.processes.start(["python3", "-c", LOGGER])
    wait_for(lambda: writer.files.exists("log"), "the first write")
    if guarded:
        filler = take_the_ballast_too(caisson, folder)
    else:
        with caisson.killed("vmm"):
            filler = take_the_last_byte(folder)
    for box in (writer, other):
        await_state(box, "paused")
    with pytest.raises(errors.DiskFullError):
        writer.run("true")
    other.pause()
    filler.unlink()
    os.sync()
    await_state(writer, "running")
    writer.files.write("enough", "")
    assert logger.wait().exit_code == 0
    assert "error" not in writer.run("dmesg | grep -i 'vdc\\|ext4'", user="root").stdout
    assert other.refresh().state == "paused"
    other.resume()


@only_full
@pytest.mark.parametrize("kind", ["btrfs", "ext4"])
def test_sandboxes_wait_for_room_and_lose_nothing(tmp_path, kind):
    def check(folder):
        # The database is on the same disk, as it is by default.
        with Installation(SETTINGS, parent=folder, seeded=False) as caisson:
            database = caisson.pid("postgres")
            client = Client(caisson.url, caisson.api_key)
            box = Sandbox.create(client=client)
            volumes = {"/data": client.volumes.create("data", size=1024)}
            hog = Sandbox.create(volumes=volumes, client=client)
            disk = layout.machines_folder(caisson.home) / box.id / layout.DISK
            assert is_shared(served.backing(disk)) == (kind == "btrfs")
            a_save_that_does_not_fit_changes_nothing(folder, box)
            a_hog_is_paused_and_goes_on_once_it_is_cleaned_up(caisson, folder, hog, box)
            assert caisson.pid("postgres") == database
            # On btrfs the database, which records the pause, cannot write without the ballast.
            for guarded in [True] if kind == "btrfs" else [True, False]:
                no_write_fails_when_someone_else_fills_the_disk(caisson, folder, box, hog, guarded)
            filler = take_the_ballast_too(caisson, folder)
            await_state(hog, "paused")
            hog.delete(discard_volume_changes=True)
            filler.unlink()
            os.sync()
            await_state(box, "running")

    on_filesystem(tmp_path, kind, 4096, check)
