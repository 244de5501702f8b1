"""A guest is ordinary Linux: its modules, devices, disk folder and limits."""

import pytest

from caisson_guest.model.paths import AGENT, DISK
from tests.support.guest import LIMITS, Guest, limits_in
from tests.support.size import only_full


def test_the_agents_disk_is_there_to_read(guest):
    assert guest.sh(f"{AGENT}/usr/bin/busybox echo hello") == "hello"
    assert b"Read-only" in guest.run(f"touch {AGENT}/new", user="root").stderr


def test_the_disk_folder_holds_what_overlayfs_cannot(fresh):
    assert fresh.sh(f"stat -c %a {DISK}; touch {DISK}/mine") == "1777"
    overlay = "mkdir l u w m; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none m"
    swap = "fallocate -l 16M swap && chmod 600 swap && mkswap swap && swapon swap"
    for script in (overlay, swap):
        assert fresh.run(script, user="root", cwd="/root").exit.code
        fresh.sh(script, user="root", cwd=DISK)
    assert fresh.number("/proc/meminfo", "SwapTotal") > 16000


@pytest.mark.parametrize(
    ("module", "script"),
    [
        ("veth", "ip link add one type veth peer two"),
        ("tun", "ip tuntap add mode tun"),
        ("loop", "truncate -s 1M /root/image && losetup --find /root/image"),
        ("binfmt_misc", "mount -t binfmt_misc none /proc/sys/fs/binfmt_misc"),
        ("dummy", "modprobe dummy"),
    ],
)
def test_a_module_loads_when_it_is_needed(guest, module, script):
    assert guest.run(["grep", f"^{module} ", "/proc/modules"]).exit.code == 1
    guest.sh(f"{script} && grep '^{module} ' /proc/modules", user="root")


def test_devices_have_debians_modes(guest):
    listing = guest.sh("cd /dev; stat -c '%n %a %G' fuse net/tun loop-control ptmx mqueue")
    assert listing.splitlines() == [
        "fuse 666 root",
        "net/tun 666 root",
        "loop-control 660 disk",
        "ptmx 666 tty",
        "mqueue 1777 root",
    ]


@pytest.mark.parametrize("way", ["sudo -i", "sudo su - user -c", "sudo runuser -l user -c"])
def test_the_limits_hold_in_a_login_shell(guest, way):
    report = "cat /proc/self/limits"
    script = f"{way} '{report}'" if way.endswith("-c") else f"{way} {report}"
    # Older versions of PAM lower it so by themselves.
    assert limits_in(guest.sh(f"ulimit -Sn 1024; {script}")) == LIMITS


@only_full
def test_a_full_disk_that_has_no_folder_boots_without_one(worker, fresh):
    """As an earlier release may have stored it."""
    fresh.sh(
        f"umount {DISK} && rmdir {DISK} && mount /dev/vdc /mnt && rmdir /mnt/folder"
        " && echo kept > /root/file && mkdir /mnt/filling"
        " && { cat /dev/zero > /mnt/filling/large; sync; cd /mnt/filling;"
        " while mkdir $((n += 1)); do :; done; sync; }",
        user="root",
    )
    with worker.machine(snapshot_id=worker.snapshot(fresh.ref), cold=True) as ref:
        booted = Guest(worker, ref)
        assert booted.sh("cat /root/file", user="root") == "kept"
        assert DISK not in booted.sh("cat /proc/mounts")


def test_the_disk_folder_outlasts_a_cold_boot(worker, fresh):
    fresh.sh(f"echo kept > {DISK}/file; sync")
    with worker.machine(snapshot_id=worker.snapshot(fresh.ref), cold=True) as ref:
        assert Guest(worker, ref).sh(f"cat {DISK}/file") == "kept"
