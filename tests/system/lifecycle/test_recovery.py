"""Starts that fail, and a power cut."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from caisson import Sandbox, errors
from caisson_host.installation import processes
from caisson_vmm.host import layout
from tests.support.installation import NAMES, wait_for
from tests.system.lifecycle.host import MARK_FILES, mark, marks

ON_DISK = [MARK_FILES[0], "/data/mark"]


def folder(host, box):
    return layout.machines_folder(host.installation.home) / box.id


@contextmanager
def spoilt(path):
    """Puts rubbish under one of a file's names, and leaves its others alone."""
    kept = path.rename(path.with_suffix(".kept"))
    path.write_bytes(b"rubbish")
    yield
    kept.replace(path)


def outdate_agent(folder):
    """Makes it another release's, which would not boot. Gives the id of this release's."""
    record = layout.read_record(folder)
    current, record.spec.images[layout.AGENT] = record.spec.images[layout.AGENT], "old"
    (folder / layout.RECORD).write_bytes(record.SerializeToString())
    (folder / layout.AGENT).unlink()
    (folder / layout.AGENT).write_bytes(bytes(4096))
    return current


def networks(host):
    return {path.name for path in (host.installation.home.runtime / "netgw/networks").iterdir()}


@pytest.mark.parametrize("victim", [None, "vmm"])
def test_a_failed_rollback_leaves_the_old_vm_running(host, victim):
    box = host.create(allow=["example.test"])
    box.snapshot()
    written, pid = mark(box), host.vm_pid(box)
    (image,) = host.objects()
    saved = image.read_bytes()
    with (
        ThreadPoolExecutor() as pool,
        host.installation.failpoint("vmm.start.prepared") as prepared,
    ):
        rollback = pool.submit(box.rollback)
        prepared.wait()
        if victim:
            # The next vmm then refuses the start before it touches anything.
            image.write_bytes(b"rubbish")
            host.installation.kill(victim)
        else:
            (folder(host, box) / layout.STATE).write_bytes(b"rubbish")
        prepared.release()
        with pytest.raises(errors.CaissonError, match="damaged" if victim else "did not start"):
            rollback.result()
    image.write_bytes(saved)
    assert (box.refresh().state, host.vm_pid(box), marks(box)) == ("running", pid, {written})
    wait_for(lambda: networks(host) == host.machines() == {box.id}, "its network to be put back")
    # Only the gateway answers for a name, and only for one that the sandbox's policy allows.
    assert box.run("getent hosts example.test").ok


def test_after_a_power_cut_one_command_boots_the_disks_where_they_are(host, client):
    installation = host.installation
    box = host.create(volumes={"/data": client.volumes.create("work", size=16)})
    box.suspend()
    written, stored = mark(box, ON_DISK), host.objects()
    box.run("sync", check=True)
    inode = (folder(host, box) / layout.DISK).stat().st_ino
    agent = outdate_agent(folder(host, box))
    pids = [installation.pid(name) for name in (processes.SUPERVISOR, *NAMES)]
    for pid in (*pids, host.vm_pid(box)):
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not installation.pid(processes.SUPERVISOR), "the supervisor to die")

    # No disk has this much free, so no sandbox can start that needs room.
    reserve = installation.settings.vmm.disk_reserve_mib
    installation.configure({"vmm": {"disk_reserve_mib": 1 << 30}})
    try:
        assert f"1 lost: {box.id}. `caisson resume --lost`" in installation.up().stderr
        client.close()
        host.connect()
        box = Sandbox.connect(box.id, client=host.client)
        findings = json.loads(installation.cli("doctor", "--json", check=False).stdout)
        assert [f["status"] for f in findings if box.id in f["detail"]] == ["warning"]

        with spoilt(folder(host, box) / layout.KERNEL):
            failed = installation.cli("resume", "--lost", check=False)
        assert failed.returncode == 1 and "did not start" in failed.stderr
        assert box.refresh().state == "lost"
        assert installation.cli("resume", "--lost").stdout == f"{box.id}\n"
    finally:
        installation.configure({"vmm": {"disk_reserve_mib": reserve}})
        installation.kill("vmm")
        installation.wait_ready()
    assert marks(box, ON_DISK) == {written}
    assert (folder(host, box) / layout.DISK).stat().st_ino == inode
    assert layout.read_record(folder(host, box)).spec.images[layout.AGENT] == agent
    assert stored >= host.objects() and len(host.objects()) == 2, "a suspension and a revision"
