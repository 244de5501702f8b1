"""Real cgroup v2. Plain processes stand for the VMs, and the tests for systemd."""

import asyncio
import ctypes
import errno
import fcntl
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import caisson_vmm
from caisson_vmm.drivers.detect import kvm_problem
from caisson_vmm.host import delegation
from caisson_vmm.host.cgroup_probe import try_cgroups
from caisson_vmm.host.cgroups import create_cgroups, out_of_memory, remove_cgroups
from caisson_vmm.host.delegation import ROOT, members
from caisson_vmm.host.memory import available_memory, memory_for_vms
from caisson_vmm.host.spawn import spawn
from caisson_vmm.model.resources import Limits
from caisson_vmm.worker.pit_threads import move_pit_threads
from tests.support.testbed.ledger import eventually

LIMITS = Limits(memory_bytes=16 << 20, cpu_quota_us=100_000, tasks=8)
ROOMY = Limits(memory_bytes=256 << 20, cpu_quota_us=100_000, tasks=8)
SLEEP = ["/bin/sleep", "600"]
USE_32_MIB = ["/bin/dd", "if=/dev/zero", "of=/dev/null", "bs=32M", "count=1", "status=none"]
CLONE_NEWNS, CLONE_NEWCGROUP = 0x20000, 0x2000000
KVM_CREATE_VM, KVM_CREATE_IRQCHIP, KVM_CREATE_PIT2 = 0xAE01, 0xAE60, 0x4040AE77


@pytest.fixture
def unit():
    """An empty cgroup with the controllers, as systemd or a container runtime would make."""
    assert delegation.unified(), "These tests need cgroup v2."
    delegation.enable_controllers(ROOT)
    cgroup = ROOT / f"test-{secrets.token_hex(4)}.service"
    cgroup.mkdir()
    yield cgroup
    asyncio.run(remove_cgroups([Path(each) for each, _, _ in os.walk(cgroup, topdown=False)]))


@contextmanager
def process_in(cgroup):
    """Gives a function that makes calls in a new process there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:

        def call(function, *arguments):
            return pool.submit(function, *arguments).result()

        cgroup.mkdir(exist_ok=True)
        (cgroup / "cgroup.procs").write_text(str(call(os.getpid)))
        yield call


def start(argv, cgroups):
    with open(os.devnull, "wb") as output:
        return spawn(argv, Path("/"), output.fileno(), (), cgroups)


def run(argv, cgroups):
    return os.waitstatus_to_exitcode(os.waitpid(start(argv, cgroups), 0)[1])


def prepare_vm(unit_name, limits):
    os.environ[delegation.UNIT_VARIABLE] = unit_name
    cgroups = [parent / "vm" for parent in delegation.parent_cgroups()]
    create_cgroups(cgroups, limits)
    return cgroups


def enter_private_namespace():
    assert not ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWCGROUP)
    script = 'mount --make-rprivate / && umount -l "$0" && mount -t cgroup2 cgroup "$0"'
    subprocess.run(["sh", "-c", script, ROOT], check=True)


def test_vms_are_limited_in_a_container_with_a_private_namespace(unit):
    with process_in(unit) as call:
        call(enter_private_namespace)
        other = call(start, SLEEP, [])
        with pytest.raises(OSError, match=os.strerror(errno.EBUSY)):
            call((ROOT / "cgroup.subtree_control").write_text, "+memory")
        assert call(try_cgroups) == [ROOT / "caisson"]
        assert [each.name for each in unit.iterdir() if each.is_dir()] == ["init"]
        assert other in members(unit / "init")
        assert call(run, USE_32_MIB, call(prepare_vm, "", LIMITS)) == -signal.SIGKILL
        assert out_of_memory([unit / "caisson/vm"])


def test_the_probe_names_a_controller_that_was_not_delegated(unit):
    (unit / "cgroup.subtree_control").write_text("+cpu +pids")
    with process_in(unit / "container") as call:
        call(enter_private_namespace)
        with pytest.raises(OSError, match="no controller for memory"):
            call(try_cgroups)
    assert not (unit / "container/caisson").exists()


def test_a_units_memory_limit_binds_its_vms(unit):
    with process_in(unit / "services") as call:
        cgroups = call(prepare_vm, unit.name, ROOMY)
        assert call(run, USE_32_MIB, cgroups) == 0
    (unit / "memory.max").write_text(str(LIMITS.memory_bytes))
    assert run(USE_32_MIB, cgroups) == -signal.SIGKILL
    (unit / "memory.max").write_text(str(1 << 30))
    with process_in(unit / "services") as call:
        call(prepare_vm, unit.name, ROOMY)
        assert call(memory_for_vms) == 1 << 30
        assert 1 << 29 < call(available_memory) < 1 << 30
    assert int((unit / "caisson/memory.high").read_text()) == 960 << 20


@pytest.mark.parametrize("subgroup", ["services", ""], ids=["systemd-254", "older"])
def test_a_vm_outlives_a_restart_of_its_unit_and_nothing_else_does(unit, subgroup):
    with process_in(unit / subgroup) as call:
        (vm,) = call(prepare_vm, unit.name, LIMITS)
        pid = call(start, SLEEP, [vm])
        service = call(start, SLEEP, [])
    assert eventually(lambda: members(vm) == [pid])
    assert vm == unit / "caisson/vm"
    assert members(unit / (subgroup or "init")) == [service]
    with pytest.raises(OSError, match=os.strerror(errno.EBUSY)), process_in(unit):
        pass

    with process_in(unit / ".control") as call:
        assert not call(delegation.reset_unit, "another.service")
        assert call(delegation.reset_unit, unit.name)
    assert members(unit / (subgroup or "init")) == []
    assert (vm / "memory.max").exists() == bool(subgroup)

    with process_in(unit / subgroup) as call:
        call(create_cgroups, [vm], LIMITS)
    assert members(vm) == [pid]
    assert int((vm / "memory.max").read_text()) == LIMITS.memory_bytes


def test_a_vm_does_not_swap(unit, tmp_path):
    swap, vm = tmp_path / "swap", unit / "caisson/vm"
    swap.touch(0o600)
    with swap.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 96 << 20)
    subprocess.run(["mkswap", "--quiet", swap], check=True)
    subprocess.run(["swapon", swap], check=True)
    try:
        create_cgroups([vm], LIMITS)
        assert run(USE_32_MIB, [vm]) == -signal.SIGKILL
        (vm / "memory.swap.max").write_text("max")
        assert run(USE_32_MIB, [vm]) == 0
    finally:
        subprocess.run(["swapoff", swap], check=True)


def make_timer():
    vm = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), KVM_CREATE_VM, 0)
    fcntl.ioctl(vm, KVM_CREATE_IRQCHIP)
    fcntl.ioctl(vm, KVM_CREATE_PIT2, bytes(64))
    return os.getpid()


def test_a_vms_timer_thread_joins_it_and_ends_with_it(unit):
    assert not kvm_problem()
    vm = unit / "caisson/vm"
    create_cgroups([vm], ROOMY)

    def timers():
        names = (Path(f"/proc/{pid}/comm").read_text().strip() for pid in members(vm))
        return [name for name in names if name.startswith("kvm-pit")]

    with process_in(vm) as call, process_in(unit / "other") as other:
        pid = call(make_timer)
        other(make_timer)
        assert timers() == []
        move_pit_threads({pid: [vm], 1: [vm]})
        assert timers() == [f"kvm-pit/{pid}"]
    asyncio.run(remove_cgroups([vm]))


# With no step that joins a cgroup, the process can be there only by birth.
BORN_THERE = """
import os, pathlib, sys
from caisson_vmm.host import spawn
spawn._launcher = lambda argv, *_: argv
cgroups = [pathlib.Path(sys.argv[1])]
os.waitpid(spawn.spawn(["/bin/cat", "/proc/self/cgroup"], pathlib.Path("/"), 1, (), cgroups), 0)
print(os.confstr("CS_GNU_LIBC_VERSION").split()[1])
"""


def pythons():
    """The emulated host's template has a newer glibc than the host itself may have."""
    yield [sys.executable], {}
    if (usr := Path("/template/usr")).exists():
        libraries = usr / "lib/x86_64-linux-gnu"
        loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
        yield [*loader, usr / "bin/python3"], {"PYTHONHOME": usr}


def test_a_process_is_born_in_its_cgroup_from_glibc_2_39(unit):
    for python, env in pythons():
        env |= {"PYTHONPATH": Path(caisson_vmm.__file__).parents[1]}
        output = subprocess.check_output([*python, "-SBc", BORN_THERE, unit], env=env, text=True)
        cgroup, glibc = output.split()
        is_new = [*map(int, glibc.split("."))] >= [2, 39]
        assert (cgroup == f"0::/{unit.name}") == is_new, output
