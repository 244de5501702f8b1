"""A hostile sandbox can be commanded and deleted, and harms neither host nor neighbour."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from caisson_lib.base.errors import Reason
from caisson_proto.vmm.v1.machine_pb2 import MACHINE_STATE_PAUSED
from caisson_vmm.host import layout
from tests.support.guest import MIB, Guest, collect, read_until, refused
from tests.support.installation import wait_for
from tests.support.worker import SHAPE

COMMANDS = "/sys/fs/cgroup/commands"
# As root, takes the agent's end of the host's connection and writes to it.
IMPOSTOR = """
import ctypes, os, socket, stat
agent = os.pidfd_open(1)
for number in os.listdir("/proc/1/fd"):
    taken = ctypes.CDLL(None).syscall(438, agent, int(number), 0)  # pidfd_getfd
    if taken >= 0 and stat.S_ISSOCK(os.fstat(taken).st_mode):
        link = socket.socket(fileno=taken)
        if link.family == socket.AF_INET and not link.getsockopt(1, socket.SO_ACCEPTCONN):
            link.sendall(b"\\xff" * 100_000)
"""


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 // MIB


@pytest.fixture
def hostile(worker, guest):
    """The module's `guest` is the neighbour, with a command that runs throughout."""
    witness = guest.events(["cat"], open_stdin=True)
    pid = next(witness).started
    vmm = worker.installation.pid("vmm")
    before = resident_mib(vmm)
    with worker.machine() as ref:
        vm = worker.pid(ref)
        yield Guest(worker, ref)
        assert guest.sh("echo neighbour") == "neighbour"
        assert resident_mib(vmm) < before + 50
        assert resident_mib(vm) < SHAPE.memory_mib + 384
    assert not worker.folder(ref).exists()
    wait_for(lambda: not Path(f"/proc/{vm}").exists(), "the VM to end")
    guest.call("SendInput", pid=pid, data=b"unharmed", close=True)
    assert collect(witness).stdout == b"unharmed"


def assert_commandable(guest):
    assert guest.sh("echo alive | cat") == "alive"
    guest.write("/dev/shm/note", b"alive")
    assert guest.read("/dev/shm/note") == b"alive"


def tasks(guest):
    return int(guest.read(f"{COMMANDS}/pids.current"))


def test_a_fork_bomb(hostile):
    bomb = ["bash", "-c", "exec 2>/dev/null; f() { f | f & }; f; while :; do f; wait; done"]
    pid = hostile.start(bomb)
    wait_for(lambda: hostile.number(f"{COMMANDS}/1/pids.events", "max"), "forks to be refused")
    assert tasks(hostile) > 100
    assert_commandable(hostile)
    hostile.kill(pid)
    wait_for(lambda: tasks(hostile) == 0, "the bomb to die")
    # It is deleted with another going off.
    hostile.start(bomb)
    wait_for(lambda: tasks(hostile) > 50, "a second bomb")


def test_a_memory_hog(hostile):
    bystander = hostile.start(["sleep", "1000"])
    hog = hostile.run(["tail", "/dev/zero"]).exit
    assert (hog.signal, hog.out_of_memory) == (signal.SIGKILL, True)
    assert not hostile.run("kill -9 $$").exit.out_of_memory
    assert not hostile.process(bystander).HasField("exit")
    hostile.start("head -c 1G /dev/zero > /dev/shm/fill; while :; do tail /dev/zero; done")
    wait_for(lambda: hostile.number(f"{COMMANDS}/memory.events", "oom_kill") >= 3, "more kills")
    assert hostile.sh("echo alive") == "alive"
    assert hostile.number("/proc/1/status", "VmLck") > 10_000


def test_a_full_disk(hostile):
    hostile.write("kept", b"old")
    fill = "fallocate -l 10G fill; cat /dev/zero >> fill; cat /dev/zero > rest"
    assert b"No space left" in hostile.run(fill).stderr
    with refused(Reason.DISK_FULL, "Remove some files"):
        hostile.write("kept", bytes(8 * MIB))
    assert hostile.read("kept") == b"old"
    assert hostile.run("head -c 6M /dev/zero").stdout == bytes(6 * MIB)
    unread = hostile.start("head -c 6M /dev/zero; echo end")
    wait_for(lambda: hostile.process(unread).HasField("exit"), "the command to end unread")
    log = collect(hostile.attach(unread))
    assert log.skipped > 0 and log.stdout.endswith(b"\0end\n")
    assert_commandable(hostile)
    disk = hostile.worker.folder(hostile.ref) / layout.DISK
    assert disk.stat().st_size == SHAPE.disk_mib * MIB
    snapshot = hostile.worker.snapshot(hostile.ref)
    with hostile.worker.machine(snapshot_id=snapshot) as ref:
        assert ref.sandbox_id in Guest(hostile.worker, ref).read("/etc/hosts").decode()
    hostile.call("RemoveFile", path="fill")
    assert hostile.write("kept", bytes(8 * MIB)).size == 8 * MIB


def test_endless_output(hostile):
    before = hostile.number("/proc/1/status", "VmRSS")
    stalled = hostile.events(["yes"])
    read_until(stalled, b"y\n")
    for _ in range(3):
        hostile.start(["yes"])
    hostile.sh("yes & true")
    unread = hostile.start(["yes"])
    wait_for(lambda: hostile.number(f"/proc/{unread}/io", "wchar") > 10 * MIB, "much output")
    assert_commandable(hostile)
    assert int(hostile.sh("df -m --output=used / | tail -1")) < SHAPE.disk_mib // 16 + 8
    assert hostile.number("/proc/1/status", "VmRSS") < before + 20 * 1024


def test_a_guest_that_sends_garbage(hostile):
    with refused(Reason.GUEST_FAULT, "broke the protocol"):
        hostile.run(["python3", "-c", IMPOSTOR], user="root")
    assert_commandable(hostile)


@contextmanager
def impatient(installation):
    def restart_with(seconds):
        installation.configure({"vmm": {"guest_timeout_seconds": seconds}})
        installation.kill("vmm")
        installation.wait_ready("vmm")

    usual = installation.settings.vmm.guest_timeout_seconds
    restart_with(5)
    try:
        yield
    finally:
        restart_with(usual)


def test_a_guest_that_sends_nothing(worker, guest):
    with worker.machine() as ref, impatient(worker.installation):
        silent = Guest(worker, ref)
        with refused(Reason.GUEST_FAULT, "not answered for 5 s. The command may have run"):
            silent.run("echo 1 > /sys/fs/cgroup/agent/cgroup.freeze", user="root")
        assert guest.sh("echo neighbour") == "neighbour"
        # A pause asks it to sync, and goes ahead without an answer.
        worker.call("PauseMachine", machine=ref)
        assert worker.status(ref).state == MACHINE_STATE_PAUSED
    assert not worker.folder(ref).exists()
