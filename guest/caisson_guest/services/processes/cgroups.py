"""The cgroups that keep commands from starving the agent or each other.

    agent/          a large share of the CPU, and no limits
    commands/       the memory limit, which leaves the agent its reserve
    commands/N/     one command's whole tree: a limit on tasks, an equal share of the CPU, and a
                    count of its processes that were killed for lack of memory

A fork bomb thus uses up only its own command's tasks and share, and another command still starts.
"""

import asyncio
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caisson_guest.model.sizing import Sizing
from caisson_guest.system import linux

_ROOT = Path("/sys/fs/cgroup")
_AGENT_CPU_WEIGHT = 1000
_MAX_SPARE = 8
_MAX_MEASURED = 64


def read_count(path: str, name: bytes) -> int:
    """From a file of `name value` lines. Zero if root has removed it."""
    try:
        words = linux.read_small(path).split()
        return int(words[words.index(name) + 1])
    except (OSError, ValueError, IndexError):
        return 0


def cpu_microseconds() -> int:
    """Of every cgroup but the agent's. Container runtimes make their own beside `commands`."""
    try:
        with os.scandir(_ROOT) as entries:
            others = [each.path for each in entries if each.is_dir() and each.name != "agent"]
    except OSError:
        return 0
    return sum(read_count(f"{path}/cpu.stat", b"usage_usec") for path in others[:_MAX_MEASURED])


class Cgroup:
    def __init__(self, path: Path, **settings: int) -> None:
        self.path = path
        path.mkdir()
        for name, value in settings.items():
            (path / name.replace("_", ".")).write_text(str(value))
        self._members = os.open(path / "cgroup.procs", os.O_WRONLY)
        self._events = os.open(path / "cgroup.events", os.O_RDONLY)

    def join(self) -> None:
        os.write(self._members, b"0")

    def kill(self) -> None:
        with suppress(FileNotFoundError):
            (self.path / "cgroup.kill").write_bytes(b"1")

    def is_empty(self) -> bool:
        try:
            return b"populated 0" in os.pread(self._events, 64, 0)
        except OSError:
            # Root has removed it.
            return True

    def memory_kills(self) -> int:
        """How many of its processes the kernel has killed for lack of memory."""
        return read_count(f"{self.path}/memory.events", b"oom_kill")

    def remove(self) -> None:
        os.close(self._members)
        os.close(self._events)
        with suppress(OSError):
            self.path.rmdir()


class Cgroups:
    def __init__(self, sizing: Sizing) -> None:
        self._tasks_per_command = sizing.tasks_per_command
        self._numbers = itertools.count(1)
        self.thawed = asyncio.Event()
        self.thawed.set()
        # Making a cgroup is a good part of the cost of a short command, so they are used again.
        self._spare: list[Cgroup] = []
        (_ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        self._agent = Cgroup(_ROOT / "agent", cpu_weight=_AGENT_CPU_WEIGHT)
        self._agent.join()
        Cgroup(_ROOT / "commands", memory_max=sizing.command_memory_bytes)
        (_ROOT / "commands/cgroup.subtree_control").write_text("+cpu +memory +pids")
        self._freezer = os.open(_ROOT / "commands/cgroup.freeze", os.O_WRONLY)
        self.release(self.acquire())

    def freeze(self) -> None:
        """Some may still be in the kernel afterwards, but none gets back to its own code."""
        os.write(self._freezer, b"1")
        self.thawed.clear()

    def thaw(self) -> None:
        if not self.thawed.is_set():
            os.write(self._freezer, b"0")
            self.thawed.set()

    def acquire(self) -> Cgroup:
        while self._spare:
            if os.path.exists((spare := self._spare.pop()).path):
                return spare
            spare.remove()
        path = _ROOT / "commands" / str(next(self._numbers))
        return Cgroup(path, pids_max=self._tasks_per_command)

    def release(self, empty: Cgroup) -> None:
        # A count of kills cannot be reset for the next command.
        if len(self._spare) < _MAX_SPARE and not empty.memory_kills():
            self._spare.append(empty)
        else:
            empty.remove()

    @contextmanager
    def joined(self, cgroup: Cgroup) -> Iterator[None]:
        """A child spawned in the block starts in the cgroup, so none of its forks is missed."""
        cgroup.join()
        try:
            yield
        finally:
            self._agent.join()
