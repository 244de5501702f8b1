"""Resizes that both drivers must get through. Each takes a running sandbox with a small disk."""

import os

import pytest

from caisson import Sandbox, errors
from caisson_vmm.serving.drives import allocated_bytes
from tests.system.lifecycle.host import MARK_FILES, mark, marks

MIB = 1 << 20
# What overlayfs and a careless copy could lose: a whiteout, an opaque folder, links, holes, owners.
AWKWARD = """
rm /etc/debian_version; rm -r /etc/skel; mkdir /etc/skel /srv/kept; cd /srv/kept
echo one > first; ln first second; ln -s nowhere dangling; mkfifo pipe; touch $'odd\\xff name'
truncate -s 20G holes; echo end >> holes; chown 12:34 first; chmod 4751 first
python3 -c 'import os; os.setxattr("first", "user.colour", b"blue")'
echo direct > /var/lib/caisson/disk/file
"""
DESCRIBE = """
cd /srv/kept; ls -A /etc/skel; test -e /etc/debian_version || echo gone
stat -c '%N %h %u:%g %a %F %s %y' * | LC_ALL=C sort; tail -c 4 holes; cat /var/lib/caisson/disk/file
python3 -c 'import os; print(os.getxattr("first", "user.colour"))'
"""


def output(box, script):
    return box.run(["bash", "-ec", script], user="root", check=True).stdout


def seen(box):
    """The CPUs, and the MiB of memory and of file system, that the guest has."""
    script = "nproc; grep MemTotal /proc/meminfo | tr -dc '0-9\\n'; stat -f -c '%b %S' /"
    cpus, memory_kib, blocks, block = map(int, output(box, script).split())
    return cpus, memory_kib >> 10, blocks * block // MIB


def has_disk(box, mib):
    return box.refresh().shape.disk_mib == mib and 0.75 * mib < seen(box)[2] <= mib


def grows_while_it_runs(installation, box):
    small, written = box.info.shape.disk_mib, mark(box)
    sleeper = box.processes.start("sleep 1000")
    before = box.snapshot(temporary=True)
    output(box, "fallocate -l 1T /filler || true")
    with pytest.raises(errors.DiskFullError, match="caisson resize ID --disk"):
        box.files.write("more", bytes(4 * MIB))

    drive = installation.home.state("vmm") / "machines" / box.id / "disk"
    held = allocated_bytes(drive)
    installation.cli("resize", box.id, "--disk", "20G")
    assert has_disk(box, 20480)
    digest = output(box, "head -c 4M /dev/urandom | tee /more | md5sum; sync").split()[0]
    # The new inode tables, of 640 MiB, were not written.
    assert allocated_bytes(drive) < held + 32 * MIB
    assert output(box, "stat -c %s /more") == f"{4 * MIB}\n"

    # This save has the snapshot of the smaller disk as its parent.
    box.suspend()
    box.resize(disk="21G")
    assert has_disk(box, 21504) and box.run(f"kill -0 {sleeper.pid}").ok
    assert output(box, "dd if=/more iflag=direct bs=1M | md5sum").split()[0] == digest

    box.rollback(before)
    assert before.shape.disk_mib == small and has_disk(box, 21504)
    assert marks(box) == {written} and not box.files.exists("/more")
    assert "EXT4-fs error" not in output(box, "dmesg")


def boots_in_another_shape(installation, box):
    output(box, AWKWARD)
    described, written, memory = output(box, DESCRIBE), mark(box), seen(box)[1]
    assert "gone" in described and "blue" in described
    more = box.info.shape.memory_mib + 128
    refusal = installation.cli("resize", box.id, "--memory", str(more), check=False)
    assert refusal.returncode and "needs a reboot. Pass `--cold`" in refusal.stderr

    cpus = min(len(os.sched_getaffinity(0)), 2)  # The emulated host has one.
    box.resize(cpus=cpus, memory=more, disk=100, cold=True)
    assert seen(box)[0] == cpus and seen(box)[1] > memory + 100 and has_disk(box, 100)
    assert output(box, DESCRIBE) == described and output(box, "uname -n") == f"{box.id}\n"
    assert marks(box, MARK_FILES[:1]) == {written} and not box.files.exists(MARK_FILES[1])

    # The new shape is saved and restored like any other, and the copied disk grows.
    written = mark(box)
    (fork,) = box.fork()
    with fork:
        fork.resize(disk=300)
        assert (seen(fork)[0], marks(fork)) == (cpus, {written}) and has_disk(fork, 300)


def keeps_files_that_do_not_fit(box):
    shape, written = box.info.shape, mark(box)
    output(box, "head -c 80M /dev/zero | tr '\\0' x > /large")
    with pytest.raises(errors.ImpossibleSizeError, match="do not fit on a disk of 64 MiB"):
        box.resize(disk=64, cold=True)
    assert (box.refresh().shape, box.info.state, marks(box)) == (shape, "running", {written})

    saved = box.snapshot(temporary=True)
    with Sandbox.create(saved, disk="1G", cpus=2, cold=True, client=box.client) as copy:
        assert has_disk(copy, 1024) and seen(copy)[0] == 2
        assert output(copy, "tr -d x < /large | wc -c; stat -c %s /large") == f"0\n{80 * MIB}\n"
