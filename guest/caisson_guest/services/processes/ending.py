"""When a command has ended, if its first process has gone and others still hold its output.

They may be filters, as in `exec > >(tee log)`, whose output belongs to the command, or background
jobs, which must not delay it. So the command lasts while they are at work, up to a bound. A filter
is known by its stdin, a pipe with no writer left, and gets the longer one. The bounds that matter
are in CPU time, so that a busy guest does not reach them sooner.
"""

import asyncio
import os
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caisson_guest.model.sizing import MIB
from caisson_guest.services.processes.pipes import Outputs
from caisson_guest.system import timeouts

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.002, 0.1
_MAX_TASKS = 128


class Spent(NamedTuple):
    seconds: float = 0
    cpu_seconds: float = 0
    output_bytes: float = 0

    def plus(self, more: "Spent") -> "Spent":
        return Spent(*(mine + theirs for mine, theirs in zip(self, more, strict=True)))

    def is_within(self, bound: "Spent") -> bool:
        return all(mine < most for mine, most in zip(self, bound, strict=True))


JOB_BOUND = Spent(5, 0.5, MIB)
FILTER_BOUND = Spent(30, 5, float("inf"))
# How long a filter may sleep without output, as on a timer or the network.
SLEEP_SECONDS = 2


class Look(NamedTuple):
    """What the command's remaining processes are doing."""

    busy: bool = False
    has_filter: bool = False
    cpu_seconds: float = 0


def should_wait(look: Look, in_all: Spent, since_filter: Spent, slept: float) -> bool:
    if not (look.busy or (look.has_filter and slept < SLEEP_SECONDS)):
        return False
    return in_all.is_within(FILTER_BOUND) and since_filter.is_within(JOB_BOUND)


async def wait_for_output(
    cgroup: Path, outputs: Outputs, stdin: str, seconds: float | None, thawed: Callable[[], bool]
) -> bool:
    """True if it leaves a filter unfinished. `stdin` is the command's own, as /proc names it."""
    loop = asyncio.get_running_loop()
    in_all = since_filter = Spent()
    pause, waited, slept, taken = _FIRST_PAUSE_SECONDS, 0.0, 0.0, outputs.taken
    cpu_seconds: float | None = None
    while outputs.is_open:
        # Frozen processes look idle.
        if thawed():
            look = _look(cgroup, stdin)
            look = look._replace(busy=look.busy or outputs.has_backlog)
            used = 0 if cpu_seconds is None else look.cpu_seconds - cpu_seconds
            # A filter is not to blame for a slow reader.
            excused = look.has_filter and outputs.is_paused
            step = Spent(0 if excused else waited, used, outputs.taken - taken)
            cpu_seconds, taken = look.cpu_seconds, outputs.taken
            in_all = in_all.plus(step)
            since_filter = Spent() if look.has_filter else since_filter.plus(step)
            slept = 0 if step.output_bytes else slept + (0 if look.busy else waited)
            overdue = seconds is not None and in_all.seconds >= seconds
            if overdue or not should_wait(look, in_all, since_filter, slept):
                return look.has_filter
        began = loop.time()
        await outputs.wait_until_closed(pause)
        waited = timeouts.counted(pause, loop.time() - began)
        pause = min(pause * 2, _LAST_PAUSE_SECONDS)
    return False


def _look(cgroup: Path, stdin: str) -> Look:
    try:
        before = _cpu_seconds(cgroup)
        tasks = _read(f"{cgroup}/cgroup.threads").split()
        busy = len(tasks) > _MAX_TASKS or any(map(_is_working, tasks))
        pids = _read(f"{cgroup}/cgroup.procs").split()[:_MAX_TASKS]
        has_filter = any(_is_filter(pid, stdin) for pid in pids)
        after = _cpu_seconds(cgroup)
    except OSError:
        # Root has removed the cgroup.
        return Look()
    # Work can pass from a task not yet looked at to one that has been, but not without the CPU.
    busy = busy or after != before
    return Look(busy, has_filter, after)


def _cpu_seconds(cgroup: Path) -> float:
    """The file begins with `usage_usec`."""
    return int(_read(f"{cgroup}/cpu.stat").split()[1]) / 1e6


def _is_working(task: str) -> bool:
    """Whether it runs, or waits for the CPU or the disk."""
    try:
        return _read(f"/proc/{task}/stat").rpartition(") ")[2].startswith(("R", "D"))
    except OSError:
        return False


def _is_filter(pid: str, own: str) -> bool:
    path = f"/proc/{pid}/fd/0"
    with suppress(OSError):
        if (name := os.readlink(path)).startswith("pipe:") and name != own:
            pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                poller = select.poll()
                poller.register(pipe, select.POLLIN)
                return any(events & select.POLLHUP for _, events in poller.poll(0))
            finally:
                os.close(pipe)
    return False


def _read(path: str) -> str:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(file, 4096).decode(errors="replace")
    finally:
        os.close(file)
