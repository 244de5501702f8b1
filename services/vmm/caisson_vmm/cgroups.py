"""Limits on a VMM process, under cgroup v2 or v1."""

import asyncio
import errno
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caisson_proto.api.v1.sandbox_pb2 import Shape

ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "pids")
_PERIOD_US = 100_000


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    cpu_quota_us: int
    tasks: int


def limits_for(shape: Shape, overhead_mib: int) -> Limits:
    """Room for the guest, for its page tables, and for the VMM's own memory and I/O threads."""
    return Limits(
        memory_bytes=(shape.memory_mib + shape.memory_mib // 64 + overhead_mib) << 20,
        cpu_quota_us=shape.cpus * _PERIOD_US + _PERIOD_US // 2,
        tasks=shape.cpus + 128,
    )


def _unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def parent_cgroups() -> list[Path]:
    """The cgroups under which VMs get theirs."""
    if _unified():
        # v2 allows no controllers below a cgroup that holds processes, such as the vmm's own.
        parent = ROOT / "caisson"
        parent.mkdir(exist_ok=True)
        for cgroup in (ROOT, parent):
            control = cgroup / "cgroup.subtree_control"
            if missing := set(_CONTROLLERS) - set(control.read_text().split()):
                control.write_text(" ".join(f"+{name}" for name in missing))
        return [parent]
    own = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), path.lstrip("/")))
    # In a container, the hierarchy is mounted from the container's own cgroup down.
    return [
        ROOT / name / own[name] if (ROOT / name / own[name]).is_dir() else ROOT / name
        for name in _CONTROLLERS
    ]


def create_cgroups(cgroups: Sequence[Path], limits: Limits) -> None:
    for cgroup in cgroups:
        cgroup.mkdir(exist_ok=True)
    if _unified():
        memory = cpu = pids = cgroups[0]
        (memory / "memory.max").write_text(str(limits.memory_bytes))
        (cpu / "cpu.max").write_text(f"{limits.cpu_quota_us} {_PERIOD_US}")
    else:
        memory, cpu, pids = cgroups
        (memory / "memory.limit_in_bytes").write_text(str(limits.memory_bytes))
        try:
            (cpu / "cpu.cfs_quota_us").write_text(str(limits.cpu_quota_us))
        except OSError as error:
            # v1 refuses a quota above an ancestor's, which then is the tighter limit.
            if error.errno != errno.EINVAL:
                raise
    (pids / "pids.max").write_text(str(limits.tasks))


def entrances(cgroups: Sequence[Path]) -> list[Path]:
    """Files to which a single-threaded process writes 0 in order to join."""
    # Moving one thread spares v1 a global lock that waits for an RCU grace period.
    return [cgroup / ("cgroup.procs" if _unified() else "tasks") for cgroup in cgroups]


def members(cgroup: Path) -> list[int]:
    try:
        return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]
    except FileNotFoundError:
        return []


def out_of_memory(cgroups: Sequence[Path]) -> bool:
    events = cgroups[0] / ("memory.events" if _unified() else "memory.oom_control")
    with suppress(FileNotFoundError):
        counts = dict(line.split() for line in events.read_text().splitlines())
        return counts.get("oom_kill", "0") != "0"
    return False


async def remove_cgroups(cgroups: Sequence[Path]) -> None:
    """Kills what is in them first. A launcher that has yet to join then fails to, and exits."""
    deadline = time.monotonic() + 120
    for cgroup in cgroups:
        while cgroup.exists():
            for pid in members(cgroup):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            try:
                cgroup.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.005)
