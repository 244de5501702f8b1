"""When a command has ended, if its first process has gone and others still hold its output.

They may be filters, as in `exec > >(tee log)`, whose output belongs to the command, or background
jobs, which must not delay it. So the command lasts while they are at work, up to a bound. A filter
is known by its stdin, a pipe with no writer left, and gets the longer one. The bounds that matter
are in CPU time, so that a busy guest does not reach them sooner.
"""

from typing import NamedTuple

from caisson_guest.model.sizing import MIB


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


class ProcessActivity(NamedTuple):
    """What the command's remaining processes are doing."""

    busy: bool = False
    has_filter: bool = False
    cpu_seconds: float = 0


def should_wait(
    activity: ProcessActivity, in_all: Spent, since_filter: Spent, slept: float
) -> bool:
    if not (activity.busy or (activity.has_filter and slept < SLEEP_SECONDS)):
        return False
    return in_all.is_within(FILTER_BOUND) and since_filter.is_within(JOB_BOUND)
