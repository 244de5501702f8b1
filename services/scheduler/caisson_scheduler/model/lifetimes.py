"""What a scope's default and longest lifetime make of the timers that are asked for."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.model.records import Sandbox
from caisson_scheduler.model.timers import Timers


class Bounds(NamedTuple):
    """In seconds. Zero is none."""

    default: int = 0
    longest: int = 0
    # The scope that sets `longest`.
    scope: str = ""


def inherited(lineage: Iterable[Bounds]) -> Bounds:
    """From the root down: the nearest default, and the least of the longest."""
    bounds = Bounds()
    for own in lineage:
        bounds = bounds._replace(default=own.default or bounds.default)
        if 0 < own.longest <= (bounds.longest or math.inf):
            bounds = bounds._replace(longest=own.longest, scope=own.scope)
    return bounds


def at_creation(timers: Timers, asked: sandbox_pb2.Timers, bounds: Bounds) -> Timers:
    """The timers of a new sandbox or fork, given those that it has if the call names none."""
    _check(asked, "timeout", bounds, bounds.longest)
    _check(asked, "lifetime", bounds, bounds.longest)
    timers = timers.changed_by(asked)
    seconds = timers.lifetime_seconds
    # A default must not cut short the timeout that a caller has chosen in place of a lifetime.
    if not (seconds or timers.timeout_seconds or asked.HasField("lifetime_seconds")):
        seconds = bounds.default
    return timers._replace(lifetime_seconds=min(filter(None, (seconds, bounds.longest)), default=0))


def in_update(
    sandbox: Sandbox, asked: sandbox_pb2.UpdateSandboxRequest, bounds: Bounds, now: datetime
) -> int | None:
    """The lifetime that counts from now on, or None if it stays as it is."""
    timers, end = asked.timers, sandbox.end_time
    # E2B's clients extend the timeout at each connect, whether or not their user named one.
    if not asked.extend_only:
        _check(timers, "timeout", bounds, bounds.longest)
    if not timers.HasField("lifetime_seconds"):
        # One from before the bound must not live for ever on new timeouts.
        unbound = bounds.longest and not end and timers.HasField("timeout_seconds")
        return bounds.longest if unbound else None
    # Its end can always be brought nearer, however old it is.
    left = (end - now).total_seconds() if end else math.inf
    age = (now - sandbox.create_time).total_seconds()
    _check(timers, "lifetime", bounds, int(min(max(bounds.longest - age, left, 0), bounds.longest)))
    return timers.lifetime_seconds


def _check(asked: sandbox_pb2.Timers, timer: str, bounds: Bounds, most: int) -> None:
    seconds = getattr(asked, f"{timer}_seconds")
    endless = timer == "lifetime" and asked.HasField("lifetime_seconds") and not seconds
    if bounds.longest and (endless or seconds > most):
        raise CaissonError(
            Reason.INVALID_ARGUMENT,
            f"Sandboxes of scope {bounds.scope or '/'} last at most {bounds.longest} s from their "
            f"creation. Give a {timer} of up to {most} s, or have the scope's limit raised.",
        )
