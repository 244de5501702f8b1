"""What every driver must do. The suite runs on the driver that this host gets: QEMU where
there is no KVM, and Firecracker where there is, as in the emulated host."""

import os
import re
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import process_pb2
from caisson_proto.vmm.v1 import machine_pb2 as pb
from caisson_vmm.host import layout
from tests.support.installation import wait_for
from tests.support.worker import SHAPE, Worker

RANDOM = "head -c 16 /dev/urandom | od -An -tx1"
# A process whose memory holds a word that is nowhere on disk, and that tells it when asked.
KEEPER = (
    "mkfifo /dev/shm/ask; (word=$(cat /proc/sys/kernel/random/uuid); "
    "while :; do echo $word > /dev/shm/ask; read _ < /dev/shm/ask; done) >/dev/null 2>&1 &"
)
ASK = "read word < /dev/shm/ask; echo > /dev/shm/ask; echo $word"

FILL = "head -c 4M /dev/urandom > /dev/shm/pages"
ZERO = "dd if=/dev/zero of=/dev/shm/pages bs=1M count=4 conv=notrunc"
# reboot(2), as `poweroff -f` calls it.
POWER_OFF = "perl -e 'syscall(169, 0xfee1dead, 0x28121969, 0x4321fedc)'"
TIMEOUT_SECONDS = 12


@pytest.fixture(scope="module")
def worker(installation):
    with Worker(installation) as worker:
        worker.prepare()
        yield worker


@pytest.fixture(scope="module")
def pair(worker):
    with worker.machine() as first, worker.machine() as second:
        yield first, second


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def timed_out(worker, ref):
    request = process_pb2.ListProcessesRequest(sandbox_id=ref.sandbox_id)
    return any(each.exit.timed_out for each in worker.processes.ListProcesses(request).processes)


def assert_clock_is_right(worker, ref):
    before = time.time()
    guest = float(worker.run(ref, "date +%s.%N").stdout)
    assert before - 1 < guest < time.time() + 1


def test_a_machine_has_its_own_kernel_shape_and_name(worker, pair):
    script = "uname -n; nproc; grep MemTotal /proc/meminfo; cat /proc/sys/kernel/random/boot_id"
    name, cpus, _, kib, _, boot_id = worker.run(pair[0], script).stdout.split()
    assert (name, int(cpus)) == (pair[0].sandbox_id, SHAPE.cpus)
    assert SHAPE.memory_mib * 0.7 < int(kib) / 1024 <= SHAPE.memory_mib
    assert boot_id != Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_clones_share_neither_random_bytes_nor_writes_and_know_the_time(worker, pair):
    first, second = pair
    assert worker.run(first, RANDOM).stdout != worker.run(second, RANDOM).stdout
    worker.run(first, "echo mine > ~/note; sync")
    assert worker.run(second, "cat ~/note", check=False).code == 1
    assert_clock_is_right(worker, second)


def test_clones_map_one_memory_file_privately(worker, pair):
    (inode,) = {(worker.folder(ref) / layout.MEMORY).stat().st_ino for ref in pair}
    for ref in pair:
        maps = Path(f"/proc/{worker.pid(ref)}/maps").read_text()
        assert set(re.findall(rf"^\S+ (\S+) \S+ \S+ {inode} ", maps, re.M)) == {"rw-p"}


def test_the_vmm_process_is_jailed(worker, pair):
    pids = [worker.pid(ref) for ref in pair]
    uids = [set(status_of(pid)["Uid"]) for pid in pids]
    assert all(len(uid) == 1 and uid != {"0"} for uid in uids) and uids[0] != uids[1]
    for thread in os.listdir(f"/proc/{pids[0]}/task"):
        status = status_of(thread)
        if not status["Name"][0].startswith("kvm-"):  # The kernel's own workers.
            assert status["Seccomp"] == ["2"] and status["NoNewPrivs"] == ["1"]
            assert int(status["CapEff"][0], 16) == int(status["CapPrm"][0], 16) == 0
    assert not {"bin", "etc", "usr", "proc", "home"} & set(os.listdir(f"/proc/{pids[0]}/root"))
    assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in (*pids, "self")}) == 3


def test_a_vmm_can_write_to_no_file_that_another_has(worker, pair):
    writable = set()
    for link in Path(f"/proc/{worker.pid(pair[0])}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.is_file() and link.lstat().st_mode & stat.S_IWUSR:
                writable.add(link.stat().st_ino)
    assert (worker.folder(pair[0]) / layout.DISK).stat().st_ino in writable
    files = worker.folder(pair[1]).iterdir()
    assert not {path.name for path in files if path.stat().st_ino in writable}


def test_the_vmm_process_has_limits(worker, pair):
    limits = {}
    for cgroup in map(Path, layout.read_record(worker.folder(pair[0])).cgroups):
        assert str(worker.pid(pair[0])) in (cgroup / "cgroup.procs").read_text().split()
        for name in ("memory.max", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us"):
            if (cgroup / name).exists():
                limits[name.partition(".")[0]] = int((cgroup / name).read_text().split()[0])
        if (cgroup / "pids.max").exists():
            limits["pids"] = int((cgroup / "pids.max").read_text())
    assert SHAPE.memory_mib << 20 < limits["memory"] < (SHAPE.memory_mib + 512) << 20
    assert 0 < limits["cpu"] < 200_000 and limits["pids"] < 1000


def test_pause_stops_the_cpus_and_timeouts_even_across_a_restart_of_the_vmm(worker, pair):
    ref, neighbour = pair
    spinner = worker.run(ref, "(while :; do :; done) >/dev/null 2>&1 & echo $!").stdout.strip()
    ticks = cpu_ticks(worker.pid(ref))
    wait_for(lambda: cpu_ticks(worker.pid(ref)) > ticks + 20, "the control: a busy guest")
    # Both have as long, but only one is paused.
    sleeper, _ = (worker.detach(each, "sleep 999", TIMEOUT_SECONDS) for each in pair)
    worker.call("PauseMachine", machine=ref)
    worker.installation.kill("vmm")
    worker.installation.wait_ready("vmm")
    assert worker.status(ref).state == pb.MACHINE_STATE_PAUSED
    assert worker.run(neighbour, "echo alive").stdout == "alive\n"
    ticks = cpu_ticks(worker.pid(ref))
    time.sleep(1.5)
    assert cpu_ticks(worker.pid(ref)) - ticks < 10
    with pytest.raises(CaissonError) as refused:
        worker.run(ref, "true")
    assert refused.value.reason == Reason.NOT_RESIDENT
    wait_for(lambda: timed_out(worker, neighbour), "the control: a timeout")
    worker.call("UnpauseMachine", machine=ref)
    worker.run(ref, f"kill {spinner} && kill {sleeper}")
    assert not timed_out(worker, ref)
    assert_clock_is_right(worker, ref)


def test_snapshots_of_snapshots_keep_memory_and_disk(worker):
    with worker.machine() as ref:
        worker.run(ref, f"echo one > ~/disk; echo one > /dev/shm/memory; {KEEPER}")
        word = worker.run(ref, ASK).stdout
        worker.snapshot(ref)
        # What changed before the first snapshot must be in the second as well.
        worker.run(ref, f"echo two >> ~/disk; {FILL}")
        second = worker.snapshot(ref, leave_paused=True)
        assert worker.status(ref).state == pb.MACHINE_STATE_PAUSED
    with worker.machine(snapshot_id=second) as ref, worker.machine(snapshot_id=second) as twin:
        assert worker.run(ref, RANDOM).stdout != worker.run(twin, RANDOM).stdout
        # Pages that go back to zeros have changed too.
        worker.run(ref, f"echo three >> /dev/shm/memory; {ZERO}")
        third = worker.snapshot(ref)
    with worker.machine(snapshot_id=third) as ref:
        assert worker.run(ref, ASK).stdout == word and len(word) > 30
        assert worker.run(ref, "cat ~/disk /dev/shm/memory").stdout == "one\ntwo\none\nthree\n"
        worker.run(ref, "cmp -n 4194304 /dev/shm/pages /dev/zero")
        assert_clock_is_right(worker, ref)


def test_a_volume_and_a_cold_start_keep_files(worker):
    worker.call("FormatVolume", revision_id="empty", size_mib=64)
    with worker.machine(volumes=[{"path": "/data", "revision_id": "empty"}]) as ref:
        worker.run(ref, "echo v > /data/v; echo d > ~/d; echo m > /dev/shm/m")
        snapshot = worker.snapshot(ref, leave_paused=True, volume_revisions={"/data": "written"})
    with worker.machine(snapshot_id=snapshot, cold=True) as ref:
        assert worker.run(ref, "cat /data/v ~/d /dev/shm/m", check=False).stdout == "v\nd\n"
        worker.run(ref, "echo again > /dev/shm/m")
        of_cold = worker.snapshot(ref)
    reader = {"path": "/other", "revision_id": "written", "read_only": True}
    with worker.machine(snapshot_id=of_cold, volumes=[reader]) as ref:
        assert worker.run(ref, "cat /dev/shm/m /other/v").stdout == "again\nv\n"
        assert "Read-only" in worker.run(ref, "touch /other/x", check=False).stderr


def test_deleted_files_give_their_space_back_and_are_not_stored(worker):
    def held_mib(name):
        return (worker.folder(ref) / name).stat().st_blocks * 512 >> 20

    def stored_mib(name):
        answer = worker.call("SnapshotMachine", machine=ref, snapshot_id=name)
        return answer.stored_bytes >> 20

    worker.call("FormatVolume", revision_id="roomy", size_mib=128)
    with worker.machine(volumes=[{"path": "/data", "revision_id": "roomy"}]) as ref:
        worker.run(ref, "head -c 20M /dev/urandom | tee ~/gone > /data/gone")
        script = "head -c 1M /dev/urandom | tee ~/kept > /data/kept; cksum ~/kept /data/kept"
        sums = worker.run(ref, script).stdout
        # Each file is on its drive and in the guest's memory.
        whole = stored_mib("whole")
        assert held_mib(layout.DISK) > 20 and held_mib(layout.VOLUMES[0]) > 20
        worker.run(ref, "rm ~/gone; sync")
        wait_for(lambda: held_mib(layout.DISK) < 8, "a running guest's space")
        worker.run(ref, "rm /data/gone")
        assert stored_mib("tidy") < 16 and whole > 40
        assert held_mib(layout.VOLUMES[0]) < 8
        script = "echo 3 > /proc/sys/vm/drop_caches"
        worker.run(ref, script, user="root")
        assert worker.run(ref, "cksum ~/kept /data/kept").stdout == sums


def test_a_vm_that_is_killed_is_lost_and_leaves_nothing(worker, pair):
    with worker.machine() as ref:
        cgroups = [*map(Path, layout.read_record(worker.folder(ref)).cgroups)]
        os.kill(worker.pid(ref), signal.SIGKILL)
        wait_for(lambda: worker.status(ref).state == pb.MACHINE_STATE_LOST, "the loss")
        assert "VM ended" in worker.status(ref).lost_reason
    assert not any(path.exists() for path in (*cgroups, worker.folder(ref)))
    assert worker.status(ref) is None
    assert worker.run(pair[0], "echo alive").stdout == "alive\n"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo c > /proc/sysrq-trigger", r"panicked \(sysrq triggered crash\).*ends with .*Offset"),
        (POWER_OFF, r"powered off\. Its console ends with .*reboot: Power"),
    ],
    ids=["panic", "power off"],
)
def test_a_guest_that_ends_itself_is_reported_as_that(worker, script, reason):
    with worker.machine() as ref:
        with pytest.raises(CaissonError, match=reason) as failure:
            worker.run(ref, script, user="root")
        assert failure.value.reason == Reason.SANDBOX_LOST
        status = worker.status(ref)
        assert status.state == pb.MACHINE_STATE_LOST and re.search(reason, status.lost_reason)
