"""Waits for the output of a command's other processes, as long as `command_end` allows."""

import asyncio
import os
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from caisson_guest.model.command_end import ProcessActivity, Spent, should_wait
from caisson_guest.services.processes.pipes import Outputs
from caisson_guest.system import linux, timeouts

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.002, 0.1
_MAX_TASKS = 128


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
            activity = _activity(cgroup, stdin)
            activity = activity._replace(busy=activity.busy or outputs.has_backlog)
            used = 0 if cpu_seconds is None else activity.cpu_seconds - cpu_seconds
            # A filter is not to blame for a slow reader.
            excused = activity.has_filter and outputs.is_paused
            step = Spent(0 if excused else waited, used, outputs.taken - taken)
            cpu_seconds, taken = activity.cpu_seconds, outputs.taken
            in_all = in_all.plus(step)
            since_filter = Spent() if activity.has_filter else since_filter.plus(step)
            slept = 0 if step.output_bytes else slept + (0 if activity.busy else waited)
            overdue = seconds is not None and in_all.seconds >= seconds
            if overdue or not should_wait(activity, in_all, since_filter, slept):
                return activity.has_filter
        began = loop.time()
        await outputs.wait_until_closed(pause)
        waited = timeouts.counted(pause, loop.time() - began)
        pause = min(pause * 2, _LAST_PAUSE_SECONDS)
    return False


def _activity(cgroup: Path, stdin: str) -> ProcessActivity:
    try:
        before = _cpu_seconds(cgroup)
        tasks = _read(f"{cgroup}/cgroup.threads").split()
        busy = len(tasks) > _MAX_TASKS or any(map(_is_working, tasks))
        pids = _read(f"{cgroup}/cgroup.procs").split()[:_MAX_TASKS]
        has_filter = any(_is_filter(pid, stdin) for pid in pids)
        after = _cpu_seconds(cgroup)
    except OSError:
        # Root has removed the cgroup.
        return ProcessActivity()
    # Work can pass from a task not yet looked at to one that has been, but not without the CPU.
    busy = busy or after != before
    return ProcessActivity(busy, has_filter, after)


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
    return linux.read_small(path).decode(errors="replace")
