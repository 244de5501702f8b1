"""Limits on a VMM process, under cgroup v2 or v1."""

import asyncio
import errno
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from caisson_vmm.host.delegation import VMS, enable_controllers, members, unified
from caisson_vmm.host.memory import memory_for_vms
from caisson_vmm.model.resources import CPU_PERIOD_US, Limits, most_for_vms

_SWAPS = Path("/proc/swaps")


def create_cgroups(cgroups: Sequence[Path], limits: Limits) -> None:
    """Also sets the limits anew on cgroups that exist."""
    for cgroup in cgroups:
        cgroup.mkdir(parents=True, exist_ok=True)
    if unified():
        memory = cpu = pids = cgroups[0]
        enable_controllers(memory.parent.parent)
        enable_controllers(memory.parent)
        # Past this the kernel slows the VMs down, and kills none. It matters while no vmm runs.
        (memory.parent / "memory.high").write_text(str(most_for_vms(memory_for_vms())))
        (memory / "memory.max").write_text(str(limits.memory_bytes))
        if (memory / "memory.swap.max").exists():
            (memory / "memory.swap.max").write_text("0")
        elif _has_swap():
            raise OSError(
                "the kernel does not account for swap, so VMs cannot be kept out of it. "
                "Run `swapoff -a`, or boot with swapaccount=1"
            )
        (cpu / "cpu.max").write_text(f"{limits.cpu_quota_us} {CPU_PERIOD_US}")
    else:
        memory, cpu, pids = cgroups
        (memory / "memory.limit_in_bytes").write_text(str(limits.memory_bytes))
        # v1 has no limit on swap alone. Swappiness needs no swap accounting; the sum does.
        (memory / "memory.swappiness").write_text("0")
        if (memory / "memory.memsw.limit_in_bytes").exists():
            (memory / "memory.memsw.limit_in_bytes").write_text(str(limits.memory_bytes))
        try:
            (cpu / "cpu.cfs_quota_us").write_text(str(limits.cpu_quota_us))
        except OSError as error:
            # v1 refuses a quota above an ancestor's, which then is the tighter limit.
            if error.errno != errno.EINVAL:
                raise
    (pids / "pids.max").write_text(str(limits.tasks))


def _has_swap() -> bool:
    return _SWAPS.exists() and len(_SWAPS.read_bytes().splitlines()) > 1


def out_of_memory(cgroups: Sequence[Path]) -> bool:
    events = cgroups[0] / ("memory.events" if unified() else "memory.oom_control")
    with suppress(FileNotFoundError):
        counts = dict(line.split() for line in events.read_text().splitlines())
        return counts.get("oom_kill", "0") != "0"
    return False


def kill_members(cgroup: Path) -> None:
    for pid in members(cgroup):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


async def remove_cgroups(cgroups: Sequence[Path]) -> None:
    """Kills what is in them first. A launcher that has yet to join then fails to, and exits."""
    deadline = time.monotonic() + 120
    for cgroup in cgroups:
        while cgroup.exists():
            kill_members(cgroup)
            try:
                cgroup.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.005)


def remove_parents(parents: Sequence[Path]) -> None:
    """Removes those that were made for VMs, unless another installation has some there."""
    for parent in parents:
        if unified() and parent.name == VMS:
            with suppress(OSError):
                parent.rmdir()
