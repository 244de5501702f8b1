"""Changing a sandbox's shape, with real VMs."""

import os
import signal
import subprocess

from caisson_vmm.host.served import backing
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.system.lifecycle import resizing
from tests.system.lifecycle.host import MARK_FILES, checkpointed, kinds, mark, marks, reaches
from tests.system.lifecycle.resizing import has_disk, output

DATA = ["/data/mark"]


def test_a_full_disk_grows_while_it_runs_and_stays_grown(host):
    resizing.grows_while_it_runs(host.installation, host.create())


def test_a_cold_resize_keeps_every_kind_of_file_on_a_smaller_disk(host):
    resizing.boots_in_another_shape(host.installation, host.create())


@only_full
def test_a_disk_too_small_for_the_files_is_refused_with_nothing_lost(host):
    resizing.keeps_files_that_do_not_fit(host.create())


@only_full
def test_a_recovery_from_before_the_growth_has_the_larger_disk(host):
    box = host.create(checkpoint_every=1)
    written = mark(box)
    checkpointed(box)
    box.set_timers(checkpoint_every="1d")
    box.pause()
    box.resize(disk="1G")
    os.kill(host.vm_pid(box), signal.SIGKILL)
    wait_for(lambda: "recovered" in kinds(box), "the recovery")
    assert has_disk(box, 1024) and marks(box) == {written}


@only_full
def test_a_lost_sandbox_shrinks_with_its_journal_replayed_and_all_four_volumes(host, client):
    volumes = {f"/data{n or ''}": client.volumes.create(f"v{n}", size=16) for n in range(4)}
    box = host.create(volumes=volumes)
    paths = [MARK_FILES[0], *DATA]
    written = mark(box, paths)
    output(box, "sync")
    os.kill(host.vm_pid(box), signal.SIGKILL)
    reaches(box, "lost")
    box.resize(disk=128, cold=True)
    assert has_disk(box, 128) and marks(box, paths) == {written}
    box.delete()
    assert marks(host.create(volumes={"/data": "v0:ro"}), DATA) == {written}


@only_full
def test_a_disk_that_grew_under_writes_to_the_largest_size_is_a_sound_file_system(host):
    box = host.create()
    script = "for i in $(seq 1000000); do mkdir -p d$((i % 50)); seq 2000 > d$((i % 50))/$i; done"
    writer = box.processes.start(script)
    for size in (257, 9000, 262144):
        box.resize(disk=size)
    assert has_disk(box, 262144)
    writer.kill()
    output(box, "fallocate -l 200G /far; fsfreeze --freeze /var/lib/caisson/disk")
    drive = backing(host.installation.home.state("vmm") / "machines" / box.id / "disk")
    checked = subprocess.run(["e2fsck", "-fn", drive], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
