"""Rates and budgets. Pure: the caller brings the time and keeps the meters."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.scope_pb2 import Limit
from caisson_proto.api.v1.secret_pb2 import Secret
from caisson_vault.model.secrets import parse_name

MAX_LIMITS = 128
# A spent budget comes back only when an admin raises it. Some clients sleep for all of this.
BUDGET_RETRY_SECONDS = 60
_SLICES = 60
_UNITS = {"day": 86400, "hour": 3600, "min": 60, "s": 1}
_UNIT_NAMES = {
    name: _UNITS[unit]
    for unit, names in {
        "day": "d day days",
        "hour": "h hr hour hours",
        "min": "m min mins minute minutes",
        "s": "s sec secs second seconds",
    }.items()
    for name in names.split()
}
_RATE = re.compile(r"([0-9]{1,12})\s*(?:/|per\s)\s*([0-9]{0,8})\s*([a-z]+)")


class Rate(NamedTuple):
    """At most `requests` in any stretch of `seconds`."""

    requests: int
    seconds: int

    def __str__(self) -> str:
        unit, length = next(item for item in _UNITS.items() if self.seconds % item[1] == 0)
        return f"{self.requests}/{self.seconds // length if self.seconds > length else ''}{unit}"


def parse_rate(text: str) -> Rate | None:
    if not text.strip():
        return None
    if (match := _RATE.fullmatch(text.strip().lower())) and match[3] in _UNIT_NAMES:
        rate = Rate(int(match[1]), int(match[2] or 1) * _UNIT_NAMES[match[3]])
        if rate.requests and 0 < rate.seconds <= 366 * _UNITS["day"]:
            return rate
    raise CaissonError(
        Reason.INVALID_ARGUMENT,
        f"{text!r} is not a rate. Write a count of 1 or more and a period of up to 366 days, such "
        "as 5/s, 10/min, 100/15min, 1000/hour or 5000/day.",
    )


def normalise_rate(text: str) -> str:
    return str(parse_rate(text) or "")


def budget_of(owner: Limit | Secret) -> int | None:
    return owner.budget if owner.HasField("budget") else None


def merge_limits(present: Iterable[Limit], changes: Iterable[Limit]) -> list[Limit]:
    """A change with neither a rate nor a budget removes its limit."""
    merged = {(limit.secret, limit.per_sandbox): limit for limit in present}
    for change in changes:
        secret = change.secret and parse_name(change.secret)
        key = secret, change.per_sandbox
        rate = normalise_rate(change.rate)
        if not rate and not change.HasField("budget"):
            merged.pop(key, None)
            continue
        old = merged.get(key, Limit())
        merged[key] = Limit(
            secret=secret,
            per_sandbox=change.per_sandbox,
            rate=rate or old.rate,
            budget=budget_of(change if change.HasField("budget") else old),
        )
    if len(merged) > MAX_LIMITS:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED, f"A scope can have {MAX_LIMITS} limits. Remove some first."
        )
    return list(merged.values())


class AppliedLimit(NamedTuple):
    """A secret's own limit, or one of a scope's. `owner` says which, for people."""

    owner: str
    rate: Rate | None
    budget: int | None


class LimitViolation(NamedTuple):
    rule: str
    retry_after: int


@dataclass(slots=True)
class Meter:
    """All uses, and the recent ones in slices of a sixtieth of the rate's period.

    A slice counts until its last use is a full period old. So no stretch of that length ever holds
    more than the rate, and a use is held back for at most one slice longer than need be.
    """

    uses: int = 0
    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def excess(self, bound: AppliedLimit, now: float) -> LimitViolation | None:
        if bound.budget is not None and self.uses >= bound.budget:
            return LimitViolation(f"budget of {bound.budget} {bound.owner}", BUDGET_RETRY_SECONDS)
        if bound.rate is None:
            return None
        while self.times and self.times[0] + bound.rate.seconds <= now:
            del self.times[0], self.counts[0]
        over = sum(self.counts) - bound.rate.requests
        if over < 0:
            return None
        index = 0
        while (over := over - self.counts[index]) >= 0:
            index += 1
        wait = math.ceil(self.times[index] + bound.rate.seconds - now)
        return LimitViolation(f"rate of {bound.rate} {bound.owner}", max(wait, 1))

    def count(self, bound: AppliedLimit, now: float) -> None:
        self.uses += 1
        if bound.rate is None:
            return
        width = bound.rate.seconds / _SLICES
        # A replica whose clock is behind joins the newest slice, which keeps them in order.
        if self.times and now // width <= self.times[-1] // width:
            self.times[-1] = max(now, self.times[-1])
            self.counts[-1] += 1
        else:
            self.times.append(now)
            self.counts.append(1)


def spend(meters: Sequence[tuple[AppliedLimit, Meter]], now: float) -> LimitViolation | None:
    """Counts one use on every meter, or on none, and then gives the limit with the longest wait."""
    worst = None
    for bound, meter in meters:
        excess = meter.excess(bound, now)
        if excess and (worst is None or excess.retry_after > worst.retry_after):
            worst = excess
    if worst is None:
        for bound, meter in meters:
            meter.count(bound, now)
    return worst
