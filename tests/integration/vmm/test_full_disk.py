"""Sandboxes on a worker whose disk runs short, by their own doing or by someone else's."""

import shutil
from contextlib import suppress

import pytest

from caisson import Client, Sandbox, errors
from tests.support.filesystem import fill, on_filesystem
from tests.support.installation import Installation, wait_for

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


def a_hog_is_paused_and_goes_on_once_it_is_tidied(folder, hog, neighbour):
    fill(folder, leave_mib=256 + 70)
    filler = hog.processes.start("exec cat /dev/zero > big")
    await_state(hog, "paused")
    assert "disk is nearly full" in hog.info.state_reason
    for call in (hog.resume, lambda: hog.run("true")):
        with pytest.raises(errors.DiskFullError, match="goes on when there is room"):
            call()
    neighbour.run("head -c 12M /dev/zero > modest; sync", check=True)
    assert (hog.refresh().state, neighbour.refresh().state) == ("paused", "running")

    assert "big" in [entry.name for entry in hog.files.list(".")]
    filler.kill()
    hog.files.remove("big")
    await_state(hog, "running")
    assert shutil.disk_usage(folder).free > 256 * MIB
    (folder / "filler").unlink()


def no_write_fails_when_someone_else_takes_the_last_byte(caisson, folder, writer, other):
    logger = writer.processes.start(["python3", "-c", LOGGER])
    wait_for(lambda: writer.files.exists("log"), "the first write")
    # With no guard, as between two of its checks.
    with caisson.killed("vmm"):
        fill(folder, leave_mib=0)
        with open(folder / "filler", "ab", 0) as file, suppress(OSError):
            while True:
                file.write(bytes(4096))
        assert shutil.disk_usage(folder).free == 0
    for box in (writer, other):
        await_state(box, "paused")
    with pytest.raises(errors.DiskFullError):
        writer.run("true")
    other.pause()
    (folder / "filler").unlink()
    await_state(writer, "running")
    writer.files.write("enough", "")
    assert writer.processes.attach(logger.pid).wait().exit_code == 0
    assert "error" not in writer.run("dmesg | grep -i 'vdc\\|ext4'", user="root").stdout
    assert other.refresh().state == "paused"


def test_sandboxes_wait_for_room_and_lose_nothing(tmp_path):
    def check(folder):
        with Installation(SETTINGS, parent=folder) as caisson:
            client = Client(caisson.url, caisson.api_key)
            first, second = (Sandbox.create(client=client) for _ in range(2))
            a_hog_is_paused_and_goes_on_once_it_is_tidied(folder, first, second)
            no_write_fails_when_someone_else_takes_the_last_byte(caisson, folder, first, second)

    on_filesystem(tmp_path, "ext4", 4096, check)
