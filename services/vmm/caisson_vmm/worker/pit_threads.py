"""Puts the kernel thread of each VM's emulated timer (PIT) in that VM's cgroups.

KVM starts it in the root cgroup, where a guest that sets a fast timer would pass its CPU quota.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from caisson_vmm.machines.control import STARTING
from caisson_vmm.machines.machine import Machine

_KTHREADD = Path("/proc/2/task/2")


def _kernel_threads() -> Iterator[tuple[str, str]]:
    """Pid and name, newest first. A private pid namespace shows none."""
    with suppress(FileNotFoundError):
        if (_KTHREADD / "comm").read_bytes() == b"kthreadd\n":
            for pid in reversed((_KTHREADD / "children").read_text().split()):
                with suppress(FileNotFoundError, ProcessLookupError):
                    yield pid, Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()


def move_pit_threads(cgroups_by_pid: Mapping[int, Sequence[Path]]) -> None:
    wanted = {f"kvm-pit/{pid}": cgroups for pid, cgroups in cgroups_by_pid.items()}
    for pid, name in _kernel_threads():
        for cgroup in wanted.pop(name, ()):
            with suppress(FileNotFoundError, ProcessLookupError):
                (cgroup / "cgroup.procs").write_text(pid)
        if not wanted:
            return


class PitThreads:
    """Moves them in batches and apart from any start, since a move waits for RCU."""

    def __init__(self, machines: Iterable[Machine]) -> None:
        self._machines = machines
        self._done: WeakSet[Machine] = WeakSet()

    async def step(self) -> None:
        new = [each for each in self._machines if each.jail.pid and each not in self._done]
        # One that is still starting may have no timer yet.
        self._done.update(each for each in new if each.record.state != STARTING)
        if new:
            jails = [each.jail for each in new]
            await asyncio.to_thread(move_pit_threads, {jail.pid: jail.cgroups for jail in jails})
