"""What was acknowledged outlasts the VM."""

import os
import signal

from tests.support.size import size
from tests.system.lifecycle.host import reaches

# Each disk has its own journal, so that one call's sync cannot cover for another's.
DISKS = ("/a", "/b", "/c", "/d", "/home/user")


def dies_and_boots(host, box):
    os.kill(host.vm_pid(box), signal.SIGKILL)
    reaches(box, "lost")
    box.resume(cold=True)


def boxed(host):
    volumes = {path: host.client.volumes.create(path[1:], size=16) for path in DISKS[:-1]}
    box = host.create(volumes=volumes)
    box.run(
        f"for d in {' '.join(DISKS)}; do echo old > $d/old; done; ln /a/old /a/hard; sync",
        check=True,
    )
    return box


def test_acknowledged_changes_outlast_the_vm(host, tmp_path):
    box = boxed(host)
    files = box.files
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/file").write_text("unpacked")
    files.write("/a/old", "rewritten")
    files.upload(tmp_path, "/b")
    box.run("echo moved > /c/made", check=True)
    files.move("/c/made", "/c/old")
    files.remove("/d/old")
    files.write("new/file", "written")
    # The control: nothing has synced this.
    box.run("echo lost > unsynced", check=True)
    dies_and_boots(host, box)
    read = [files.read_text(path) for path in ("/a/hard", "/b/deep/file", "/c/old", "new/file")]
    assert read == ["rewritten", "unpacked", "moved\n", "written"]
    assert not files.exists("/d/old")
    assert not files.exists("unsynced") or not files.read("unsynced")
    if size(usual=False, full=True):  # Each is a whole boot.
        files.mkdir("/a/made/deep")
        files.write("/b/old", "replaced")
        files.move("/c/old", "/d/across")
        files.write("old", "replaced")
        dies_and_boots(host, box)
        assert files.exists("/a/made/deep") and not files.exists("/c/old")
        read = [files.read_text(path) for path in ("/b/old", "/d/across", "old")]
        assert read == ["replaced", "moved\n", "replaced"]

        box.run("echo kept > paused", check=True)
        box.pause()
        dies_and_boots(host, box)
        assert files.read_text("paused") == "kept\n"
