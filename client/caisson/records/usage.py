"""What the calls on quotas and usage return. A scope's figures include all that is below it."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Quota:
    """The most of each of `Holdings` at one time, and sandboxes' lifetimes. None is no limit."""

    sandboxes: int | None
    cpus: int | None
    memory_mib: int | None
    storage_mib: int | None
    default_lifetime_seconds: int | None
    """For a sandbox that is given neither a lifetime nor a timeout."""
    max_lifetime_seconds: int | None


@dataclass(frozen=True, kw_only=True)
class Holdings:
    sandboxes: int
    """All that are not deleted."""
    cpus: int
    """Of the sandboxes that are starting, running or paused, as is `memory_mib`."""
    memory_mib: int
    storage_mib: int


@dataclass(frozen=True, kw_only=True)
class Consumption:
    sandbox_seconds: float
    cpu_seconds: float
    memory_mib_seconds: float
    storage_mib_seconds: float
    sandboxes_created: int


@dataclass(frozen=True, kw_only=True)
class ScopeUsage:
    scope: str
    quota: Quota
    """Its own. Those of the scopes above it apply as well."""
    effective_quota: Quota
    """The least of each limit, among its own and those above it, which other scopes share."""
    held: Holdings
    """Now, whatever the period."""
    stored_bytes: int | None
    """What a tenant, or for the root everything, took in the store at `stored_time`."""
    stored_time: datetime | None
    consumed: Consumption
    since: datetime | None
    until: datetime
