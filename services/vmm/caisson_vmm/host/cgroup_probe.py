"""Tries what the start of a VM does with cgroups, for `caisson doctor`."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from caisson_vmm.host.cgroups import create_cgroups, remove_cgroups, remove_parents
from caisson_vmm.host.delegation import ROOT, parent_cgroups, unified
from caisson_vmm.host.spawn import CAN_START_IN_CGROUP, spawn
from caisson_vmm.model.resources import Limits

_LIMITS = Limits(memory_bytes=64 << 20, cpu_quota_us=100_000, tasks=8)


def try_cgroups() -> list[Path]:
    """Runs a process under limits, and gives the cgroups that VMs go below. Raises OSError."""
    parents = parent_cgroups()
    cgroups = [parent / f"caisson-probe-{secrets.token_hex(6)}" for parent in parents]
    try:
        create_cgroups(cgroups, _LIMITS)
        _run_in(cgroups)
    finally:
        asyncio.run(remove_cgroups(cgroups))
        remove_parents(parents)
    return parents


def _run_in(cgroups: Sequence[Path]) -> None:
    reading, writing = os.pipe()
    with open(reading, errors="replace") as output:
        try:
            pid = spawn(["/bin/true"], Path("/"), writing, (), cgroups)
        finally:
            os.close(writing)
        complaint = output.read().strip()
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        raise OSError(f"no process can run in {cgroups[0].parent}: {complaint or status}")


def starts_wait_for_rcu() -> bool:
    """Whether each start waits for a grace period, which mounting with favordynmods would spare."""
    mounts = (line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines())
    options = [fields[3].split(b",") for fields in mounts if fields[1] == bytes(ROOT)]
    favoured = any(b"favordynmods" in each for each in options)
    # Before 6.0 there is no such option, and no wait.
    is_affected = int(os.uname().release.partition(".")[0]) >= 6
    return unified() and is_affected and not favoured and not CAN_START_IN_CGROUP
