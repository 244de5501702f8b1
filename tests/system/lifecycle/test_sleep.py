"""Pausing, suspending and waking, by call and by timer."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from caisson import Sandbox, errors
from caisson_vmm.store import manifests
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.pieces import chunks_in
from tests.support.installation import wait_for
from tests.support.keys import VaultKeys, key_from_vault
from tests.support.size import size
from tests.support.stored import flip
from tests.system.lifecycle.host import MARK_FILES, each, kinds, mark, marks, reaches

CYCLES = size(usual=4, full=20)
# Its count lives in its memory alone.
COUNTER = 'n=0; while read -r word; do n=$((n + 1)); echo "$$ $n $word"; done'


def next_line(process):
    text = ""
    with closing(process.output(timeout=120)) as output:
        while not text.endswith("\n"):
            text += next(output).data.decode()
    return text


def read_manifest(host, path):
    return manifests.decode(path.name, path.read_bytes(), VaultKeys(host.installation.home))


def test_cycles_of_sleep_keep_writes_processes_output_and_the_time(host):
    box = host.create()
    counter = box.processes.start(COUNTER, open_stdin=True)
    lines = []
    for cycle in range(1, CYCLES + 1):
        box.run(f"echo {cycle} >> ~/log", check=True)
        written = mark(box)
        counter.send(f"before{cycle}\n")
        box.suspend()
        assert host.machines() == set()
        if cycle % 2:
            box.resume()
        before = time.time()
        guest_time = float(box.run("echo $EPOCHREALTIME").stdout)
        assert before - 1 <= guest_time <= time.time() + 1
        assert marks(box) == {written}
        counter = box.processes.attach(counter.pid, offset=counter.offset)
        lines.append(next_line(counter))
        assert lines[-1] == f"{counter.pid} {cycle} before{cycle}\n"
    assert box.files.read_text("log").split() == [str(cycle) for cycle in range(1, CYCLES + 1)]
    assert kinds(box) == ["created", *["suspended", "resumed"] * CYCLES]
    wait_for(lambda: len(host.objects()) == 1, "earlier suspensions to be collected")


def test_a_suspended_sandbox_holds_nothing_on_its_worker(host, client):
    box = host.create()
    held = {item.split()[0] for item in host.installation.leftovers()}
    assert held >= {"process", "cgroup", "file"}
    box.suspend()
    host.holds_nothing(but=host.objects())
    (worker,) = client.workers.list()
    assert (worker.used_memory_mib, worker.sandboxes) == (0, 0)


def test_a_paused_sandbox_uses_no_cpu_and_a_call_wakes_it(host):
    box = host.create()
    spinner = box.processes.start("while :; do :; done")
    stat = Path(f"/proc/{host.vm_pid(box)}/stat")

    def ticks():
        return sum(map(int, stat.read_text().rpartition(")")[2].split()[11:13]))

    box.pause()
    paused_at = ticks()
    time.sleep(1)
    assert ticks() - paused_at <= 2
    assert [process.pid for process in box.processes.list()] == [spinner.pid]
    assert box.refresh().state == "running"
    wait_for(lambda: ticks() - paused_at > 20, "the guest to spin again")


def test_timers_spare_a_busy_job_and_not_a_server_that_waits(host):
    busy = host.create()
    job = busy.run("nohup sh -c 'while :; do :; done' >/dev/null 2>&1 & echo $!").stdout
    busy.set_timers(idle_pause=1, idle_suspend=2)
    brief = host.create(lifetime=2)
    idle = host.create()
    assert idle.info.timers.idle_suspend_seconds == 6 * 3600
    written = mark(idle)
    idle.processes.start("python3 -m http.server")
    idle.set_timers(idle_pause=1)
    reaches(idle, "paused")
    idle.set_timers(idle_suspend=2)
    reaches(idle, "suspended")
    reaches(brief, "deleted")
    assert kinds(busy) == ["created", "updated"]
    busy.run(f"kill {job}", check=True)
    assert marks(idle) == {written}
    reaches(busy, "suspended")


def test_two_resumes_start_one_vm(host):
    box = host.create()
    written = mark(box)
    box.suspend()
    each(lambda call: call(), [box.resume, box.resume, lambda: marks(box), lambda: marks(box)])
    assert kinds(box) == ["created", "suspended", "resumed"]
    assert marks(box) == {written}


def test_a_delete_during_a_suspend_comes_after_it(host):
    box = host.create()
    with (
        ThreadPoolExecutor() as threads,
        host.installation.failpoint("vmm.snapshot.captured") as point,
    ):
        suspend = threads.submit(box.suspend)
        point.wait()
        delete = threads.submit(box.delete)
        time.sleep(0.5)
        assert not delete.done()
    suspend.result(), delete.result()
    assert kinds(box) == ["created", "suspended", "deleted"]


@pytest.mark.parametrize("file", size(usual=["memory"], full=["memory", "state"]))
def test_a_corrupt_chunk_is_never_booted(host, file):
    box = host.create()
    written = mark(box)
    box.suspend()
    (image,) = host.objects()
    names = chunks_in(read_manifest(host, image).files[file])
    good = {path: path.read_bytes() for path in (host.store / chunk_key(name) for name in names)}
    for path, content in good.items():
        path.write_bytes(flip(content))
    # As on another worker, which has no copy of its own.
    with host.installation.killed("vmm"):
        shutil.rmtree(host.installation.home.state("vmm") / "cache")
    for call in (box.resume, lambda: box.run("true")):
        with pytest.raises(errors.SnapshotCorruptError):
            call()
    assert (box.refresh().state, host.machines()) == ("suspended", set())
    for path, content in good.items():
        path.write_bytes(content)
    assert marks(box) == {written}


def test_an_incompatible_snapshot_is_refused_by_name_and_resumes_cold(host):
    box = host.create()
    written = mark(box)
    box.suspend()
    box.snapshot("old")
    (image,) = host.objects()
    manifest = read_manifest(host, image)
    manifest.spec.platform.version = "0.1"
    key = key_from_vault(host.installation.home, manifest.key_id)
    image.write_bytes(stored := manifests.encode(image.name, manifest, key))
    for call in (box.resume, box.rollback, lambda: host.create("old")):
        with pytest.raises(errors.SnapshotIncompatibleError, match=r"version 0\.1.*--cold"):
            call()
    assert box.refresh().state == "suspended"
    assert image.read_bytes() == stored

    def has_files_only(box):
        on_disk, in_memory = MARK_FILES
        return box.files.read_text(on_disk) == written and not box.files.exists(in_memory)

    host.installation.cli("resume", "--cold", box.id)
    assert has_files_only(box)
    later = mark(box)
    box.suspend()
    assert marks(box) == {later}
    if size(usual=False, full=True):  # Each is a whole boot.
        box.rollback("old", cold=True)
        assert has_files_only(box)
        assert has_files_only(host.create("old", cold=True))


def test_a_lost_sandbox_resumes_cold_with_its_disk_and_volume(host, client):
    box = host.create(volumes={"/data": client.volumes.create("work", size=16)})
    paths = [MARK_FILES[0], "/data/mark"]
    written = mark(box, paths)
    box.run("sync", check=True)
    with (
        host.installation.failpoint("scheduler.suspend.named") as named,
        ThreadPoolExecutor() as pool,
    ):
        suspending = pool.submit(box.suspend)
        named.wait()
        os.kill(pid := host.vm_pid(box), signal.SIGKILL)
        wait_for(lambda: not Path(f"/proc/{pid}").exists(), "the vmm to notice")
        named.release()
        with pytest.raises(errors.SandboxLostError):
            suspending.result()
    assert box.refresh().state == "lost"
    box.resume(cold=True)
    assert marks(box, paths) == {written}

    os.kill(host.vm_pid(box), signal.SIGKILL)
    reaches(box, "lost")
    box.delete()
    assert "as after a power cut" in list(box.events())[-1].detail


def test_down_suspends_and_up_resumes(host, client):
    running, paused = host.create(), host.create()
    writer = host.create(volumes={"/data": client.volumes.create("work", size=16)})
    counter = running.processes.start(COUNTER, open_stdin=True)
    counter.send("before\n")
    written = mark(running), mark(paused), mark(writer, ["/data/mark"])
    paused.pause()
    host.installation.down()
    host.holds_nothing(but=host.objects())
    host.installation.up()
    client.close()
    host.connect()
    running, paused, writer = (
        Sandbox.connect(box.id, client=host.client) for box in (running, paused, writer)
    )
    reaches(running, "running")
    reaches(writer, "running")
    assert paused.refresh().state == "suspended"
    assert (*marks(running), *marks(paused), *marks(writer, ["/data/mark"])) == written
    assert next_line(running.processes.attach(counter.pid)) == f"{counter.pid} 1 before\n"
