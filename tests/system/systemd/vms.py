"""What both kinds of installation are asked about their VMs."""

import shlex

from tests.support.installation import wait_for
from tests.support.systemd_host.shell import PATIENCE

# Neither a tmpfs nor a process would come through a cold boot.
_REMEMBER = "echo remembered > /dev/shm/note; setsid sleep 99999 &> /dev/null < /dev/null &"
_RECALL = "cat /dev/shm/note; pgrep -c -x sleep"


def start_sandbox(caisson):
    """`caisson` runs the command line with these arguments, and gives its output."""
    box = caisson("create").split()[-1]
    caisson(f"exec {box} -- bash -c {shlex.quote(_REMEMBER)}")
    return box


def assert_it_has_its_memory(caisson, box):
    assert caisson(f"exec {box} -- bash -c {shlex.quote(_RECALL)}") == "remembered\n1\n"


def pid_of(host, box):
    return int(host.run(f"cat /var/lib/caisson/vmm/machines/{box}/pid"))


def assert_it_is_firecracker_inside(host, box, unit):
    pid = pid_of(host, box)
    assert host.run(f"cat /proc/{pid}/comm").startswith("firecracker")
    cgroup = host.run(f"cat /proc/{pid}/cgroup").strip().removeprefix("0::")
    assert cgroup.startswith(f"/system.slice/{unit}/caisson/")
    memory, swap = host.run(f"cd /sys/fs/cgroup{cgroup}; cat memory.max memory.swap.max").split()
    assert memory.isdigit() and swap == "0"


def unit_property(host, unit, name):
    return host.run(f"systemctl show --value --property={name} {unit}").strip()


def kill_and_await_restart(host, unit, pid):
    before = unit_property(host, unit, "InvocationID")
    host.run(f"kill -9 {pid}")
    wait_for(lambda: unit_property(host, unit, "InvocationID") != before, "a restart")
    wait_for(lambda: unit_property(host, unit, "ActiveState") == "active", unit, PATIENCE)
