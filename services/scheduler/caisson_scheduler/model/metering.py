"""Usage over a period, from the running totals that the database keeps for each scope."""

from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.quota_pb2 import Consumption
from caisson_scheduler.model.timestamps import EPOCH


class Reading(NamedTuple):
    """A scope's usage at `time`: what it had consumed, and what it held from then on."""

    time: datetime = EPOCH
    sandboxes: int = 0
    cpus: int = 0
    memory_mib: int = 0
    storage_mib: int = 0
    parked_cpus: int = 0
    parked_memory_mib: int = 0
    sandboxes_created: int = 0
    sandbox_seconds: Decimal = Decimal()
    cpu_seconds: Decimal = Decimal()
    memory_mib_seconds: Decimal = Decimal()
    storage_mib_seconds: Decimal = Decimal()

    def integrals(self, moment: datetime) -> tuple[Decimal, ...]:
        """As of a moment before the scope's next change."""
        seconds = Decimal(str(max((moment - self.time).total_seconds(), 0)))
        return (
            self.sandbox_seconds + seconds * self.sandboxes,
            self.cpu_seconds + seconds * (self.cpus - self.parked_cpus),
            self.memory_mib_seconds + seconds * (self.memory_mib - self.parked_memory_mib),
            self.storage_mib_seconds + seconds * self.storage_mib,
        )


class Period(NamedTuple):
    since: datetime
    until: datetime


def period(since: datetime | None, until: datetime | None, now: datetime) -> Period:
    """Readings are exact only at whole hours and at present, so the ends move back to those."""
    if since and until and since > until:
        raise CaissonError(Reason.INVALID_ARGUMENT, "`since` must not be later than `until`.")
    end = min(_whole_hour(until), now) if until else now
    return Period(min(_whole_hour(since or EPOCH), end), end)


def _whole_hour(moment: datetime) -> datetime:
    return moment.replace(minute=0, second=0, microsecond=0)


def consumed(first: Reading, last: Reading, over: Period) -> Consumption:
    """`first` and `last` are the latest readings before the period's start and its end."""
    ends = zip(first.integrals(over.since), last.integrals(over.until), strict=True)
    sandboxes, cpus, memory, storage = (float(after - before) for before, after in ends)
    return Consumption(
        sandbox_seconds=sandboxes,
        cpu_seconds=cpus,
        memory_mib_seconds=memory,
        storage_mib_seconds=storage,
        # A create that began before the period may have failed in it.
        sandboxes_created=max(last.sandboxes_created - first.sandboxes_created, 0),
    )
